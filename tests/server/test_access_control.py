from itertools import repeat

import pytest
from starlette.testclient import TestClient

from rabbet import InvalidRequest
from rabbet._server.access_control import read_host, read_origin
from rabbet._server.app import create_app
from rabbet._server.settings import Settings
from rabbet.testing import scripted

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
SITE = "https://app.example"
KEY = "s3cret-key"


@pytest.fixture(scope="module")
def client_of():
    """Requests go straight to the app, whatever their headers name."""
    with scripted(repeat("Hi")) as model:
        yield lambda **settings: TestClient(
            create_app(model, Settings(name="fake", **settings)), base_url="http://localhost:8000"
        )


def outcome(response):
    return response.status_code, response.json().get("error", {}).get("code")


@pytest.mark.parametrize(
    ("settings", "admitted", "refused"),
    [
        (
            {},
            ["localhost", "LocalHost.:80", "app.localhost:1", "127.0.0.1:8000", "127.0.1.1", "[::1]:8000"],
            ["site.example", "localhost.example", "127.0.0.1.example", "a@localhost", "0.0.0.0", "192.0.2.1", "", "["],
        ),
        ({"hosts": ("LLM.internal",)}, ["llm.internal:9", "localhost"], ["a.llm.internal", "192.0.2.1"]),
        ({"hosts": ("*",)}, ["site.example"], []),
        ({"loopback": False}, ["llm:8000", "192.0.2.1"], []),
        ({"loopback": False, "hosts": ("llm",)}, ["llm:8000", "192.0.2.1", "[2001:db8::1]", "localhost"], ["other"]),
    ],
)
def test_the_host_is_checked(client_of, settings, admitted, refused):
    client = client_of(**settings)
    outcomes = {host: outcome(client.get("/health", headers={"Host": host})) for host in admitted + refused}
    assert outcomes == dict.fromkeys(admitted, (200, None)) | dict.fromkeys(refused, (403, "host_not_allowed"))


@pytest.mark.parametrize("loopback", [True, False])
@pytest.mark.parametrize(
    "origin", ["null", "", "http://localhost:5173", "http://localhost", "http://app.example", f"{SITE}.other.example"]
)
def test_other_sites_pages_are_refused(client_of, origin, loopback):
    client = client_of(origins=(SITE,), loopback=loopback)
    for method in ("POST", "OPTIONS"):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        response = client.request(method, CHAT, json=HELLO, headers=headers)
        assert outcome(response) == (403, "origin_not_allowed")
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    ("origins", "origin"),
    [((), "http://localhost:8000"), ((SITE,), SITE), (("HTTPS://App.example:443/",), SITE), (("*",), "null")],
)
def test_own_and_allowed_pages_can_read_replies(client_of, origins, origin):
    for stream in (False, True):
        response = client_of(origins=origins).post(CHAT, json=HELLO | {"stream": stream}, headers={"Origin": origin})
        assert response.status_code == 200
        assert (response.headers["access-control-allow-origin"], response.headers["vary"]) == (origin, "Origin")


@pytest.mark.parametrize(
    ("settings", "host", "status"),
    [
        ({}, "site.example:8000", 403),
        ({}, "192.0.2.1:8000", 200),
        ({"hosts": ("site.example",)}, "site.example:8000", 200),
        ({"api_keys": (KEY,)}, "site.example:8000", 200),
    ],
)
def test_a_strangers_name_for_an_open_server_is_not_its_own_origin(client_of, settings, host, status):
    headers = {"Host": host, "Origin": f"http://{host}", "Authorization": f"Bearer {KEY}"}
    assert client_of(loopback=False, **settings).post(CHAT, json=HELLO, headers=headers).status_code == status


def test_a_preflight_needs_no_key_and_grants_what_an_sdk_sends(client_of):
    asked = {
        "Origin": SITE,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type,x-stainless-os",
        "Access-Control-Request-Private-Network": "true",
    }
    response = client_of(origins=(SITE,), api_keys=(KEY,)).options(CHAT, headers=asked)
    assert response.status_code == 204
    assert response.headers["access-control-allow-origin"] == SITE
    assert response.headers["access-control-allow-headers"] == asked["Access-Control-Request-Headers"]
    assert response.headers["access-control-allow-private-network"] == "true"
    assert response.headers["access-control-allow-methods"] == "GET, POST, DELETE"


@pytest.mark.parametrize(
    ("settings", "route", "status"),
    [({}, CHAT, 400), ({"api_keys": (KEY,)}, CHAT, 401), ({}, "/v1/absent", 404), ({"queue": 0}, CHAT, 429)],
)
def test_an_allowed_page_can_read_errors(client_of, settings, route, status):
    response = client_of(origins=(SITE,), **settings).post(route, json={}, headers={"Origin": SITE})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, SITE)
    assert "Retry-After" in response.headers["access-control-expose-headers"]


@pytest.mark.parametrize(
    "sent", [None, "", "Bearer", KEY, f"Basic {KEY}", f"Bearer {KEY}2", "Bearer s3cret", "Bearer é"]
)
def test_a_wrong_key_is_refused_and_not_echoed(client_of, sent):
    headers = {} if sent is None else {"Authorization": sent.encode()}
    response = client_of(api_keys=(KEY,)).post(CHAT, json=HELLO, headers=headers)
    assert outcome(response) == (401, "invalid_api_key")
    assert response.headers["www-authenticate"] == 'Bearer realm="rabbet"'
    assert "s3cret" not in response.text


@pytest.mark.parametrize("sent", [f"Bearer {KEY}", f"bearer  {KEY}"])
def test_the_right_key_is_admitted(client_of, sent):
    response = client_of(api_keys=(KEY,)).post(CHAT, json=HELLO, headers={"Authorization": sent})
    assert response.json()["choices"][0]["message"]["content"] == "Hi"


def test_the_key_may_come_in_anthropics_header(client_of):
    client = client_of(api_keys=(KEY,))
    assert client.post(CHAT, json=HELLO, headers={"x-api-key": KEY}).is_success
    for wrong in ("", KEY[:-1], f"Bearer {KEY}", "é"):
        response = client.post(CHAT, json=HELLO, headers={"x-api-key": wrong.encode()})
        assert (response.status_code, response.json()["error"]["message"]) == (401, "the API key is wrong")


def test_only_health_and_the_playground_need_no_key(client_of):
    client = client_of(api_keys=(KEY,))
    expected = {"/": 200, "/health": 200, "/playground/absent.js": 404, "/playground/%2e%2e/metrics": 404}
    expected |= dict.fromkeys(["/metrics", "/v1/models", "/healthy", "/v1/models/health"], 401)
    assert {path: client.get(path).status_code for path in expected} == expected


def test_every_route_of_the_apis_has_the_key_check_and_the_limits(client_of):
    client, busy, key = client_of(api_keys=(KEY,)), client_of(queue=0), {"x-api-key": KEY}
    paths = client.get("/openapi.json", headers=key).json()["paths"]
    routes = [(method, path) for path in paths if path.startswith("/v1/") for method in paths[path]]
    assert {("post", f"/v1/{name}") for name in ("messages", "embeddings", "rerank")} < set(routes)
    for method, path in routes:
        assert outcome(client.request(method, path)) == (401, "invalid_api_key")
        if method == "post":
            assert client.post(path, headers=key | {"Content-Length": str(33 << 20)}).status_code == 413
            assert "nested" in client.post(path, headers=key, content='{"a":' * 200 + "1" + "}" * 200).text
            assert outcome(busy.post(path, json={})) == (429, "queue_full")


def test_flags_are_spelled_as_headers_are():
    assert [read_host(text) for text in ("LLM.internal.", "fd00::1", "[fd00::1]")] == ["llm.internal", *["fd00::1"] * 2]
    origins = ["http://a.example:8080", "https://a.example:80", "tauri://localhost", "http://[::1]:5173"]
    assert [read_origin(text) for text in origins] == origins


@pytest.mark.parametrize(
    ("read", "text"),
    [
        *((read_host, text) for text in ("", "http://llm", "llm:8000", "beef:80", "a,b", "*.example")),
        *((read_origin, text) for text in ("", "null", "localhost:5173", f"{SITE}/page", "https://*.example")),
    ],
)
def test_a_flag_that_could_never_match_is_refused(read, text):
    with pytest.raises(InvalidRequest, match="write one such as"):
        read(text)
