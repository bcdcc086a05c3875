"""The proxy is a mock on loopback. No other host's name is ever looked up."""

import base64
import os
import sys

import pytest
from support.mock_server import Whole, mock_server, says

import rabbet
from rabbet._backends.remote.address import read_address

LISTED = {"http://model.invalid/v1/models": Whole({"data": [{"id": "m"}]})}


@pytest.fixture(autouse=True)
def _no_proxy_of_the_machine_s(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(("name", "scheme"), [("HTTP_PROXY", "http://"), ("http_proxy", ""), ("ALL_PROXY", "http://")])
def test_requests_go_through_the_proxy(monkeypatch, name, scheme):
    with mock_server(says("Hi"), pages=LISTED) as proxy:
        monkeypatch.setenv(name, f"{scheme}ada:sesame@127.0.0.1:{proxy.server_port}")
        with rabbet.load("http://model.invalid") as model:
            assert model.chat().send("Hello").text == "Hi"
    assert proxy.paths == ["http://model.invalid/v1/chat/completions"]
    assert proxy.headers[-1]["Proxy-Authorization"] == f"Basic {base64.b64encode(b'ada:sesame').decode()}"


def test_https_asks_for_a_tunnel_and_a_refusal_names_the_proxy(monkeypatch):
    with mock_server() as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://ada:sesame@127.0.0.1:{proxy.server_port}")
        with pytest.raises(rabbet.ModelError, match=f"through the proxy 127.0.0.1:{proxy.server_port}: 403") as caught:
            rabbet.load("https://model.invalid", api_key="key")
    assert proxy.paths == ["model.invalid:443"] and "Authorization" not in proxy.headers[0]
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize(
    ("host", "exempt", "direct"),
    [
        *[(host, "", True) for host in ("localhost", "a.localhost", "127.2", "0.0.0.0", "[::1]", "LOCALHOST.")],
        *[
            ("gpu.lab.invalid", entry, True)
            for entry in ("a, .lab.invalid", "*.invalid", "a,*", "gpu.lab.invalid:8000")
        ],
        ("192.0.2.7", "192.0.2.0/24", True),
        ("[2001:db8::1]", "2001:db8::1", True),
        ("192.0.2.7", "192.0.2.128/25", False),
        ("localhost.invalid", "host.invalid", False),
    ],
)
def test_which_hosts_are_reached_directly(monkeypatch, host, exempt, direct):
    monkeypatch.setenv("ALL_PROXY", "http://proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", exempt)
    assert (read_address(f"http://{host}:8000", None).proxy is None) == direct


def test_a_socks_proxy_without_its_package_is_a_clear_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    with mock_server() as proxy, pytest.raises(rabbet.ModelError, match="socksio"):
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{proxy.server_port}")
        rabbet.load("http://model.invalid")


def test_a_malformed_proxy_is_named_and_not_quoted(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "ftp://ada:sesame@proxy.invalid")
    with pytest.raises(rabbet.InvalidRequest, match="HTTP_PROXY") as caught:
        read_address("http://model.invalid", None)
    assert "sesame" not in str(caught.value)
