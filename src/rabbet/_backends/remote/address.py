"""A server's URL, credentials and proxy. No error here quotes them, since a URL may hold a password."""

import base64
import ipaddress
import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import httpx2

from rabbet._core.errors import InvalidRequest

# Neither OPENAI_API_KEY nor the key of `rabbet serve`: those were not set to be sent to whatever host is named.
KEY_VARIABLE = "RABBET_REMOTE_API_KEY"
_ROUTE = re.compile(r"/(chat/completions|completions|models)$")


@dataclass(frozen=True)
class Address:
    url: str  # of the API's root, fit to be shown
    headers: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    proxy: httpx2.URL | None = field(repr=False)

    def quote(self, text: str) -> str:
        """What a server or the HTTP library said, as one short line. Servers repeat the keys that they refuse."""
        for secret in filter(None, (*self.secrets, self.proxy.password if self.proxy else "")):
            text = text.replace(secret, "***")
        return " ".join(text.split())[:400]


def read_address(text: str, api_key: object) -> Address:
    url = _parsed(text)
    if url is None or not url.host or "@" in url.path or not 0 < (url.port or 80) < 1 << 16:
        raise InvalidRequest("a server's URL must be like http://host:8000/v1, with any password percent-encoded")
    if url.query or url.fragment.strip("/"):  # "#/" is how a browser shows llama-server's page
        raise InvalidRequest("a server's URL takes no ? or # part")
    path = _ROUTE.sub("", url.raw_path.decode().rstrip("/?") or "/v1")
    shown = f"{url.scheme}://{url.netloc.decode()}{path}"
    proxy = _proxy_for(url)
    if url.userinfo:
        if api_key is not None:
            raise InvalidRequest("give either a user and password in the URL, or an API key", "api_key")
        token = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        return Address(
            shown, {"Authorization": f"Basic {token}"}, (token, url.password or url.username or token), proxy
        )
    key = _key(api_key)
    return Address(shown, {"Authorization": f"Bearer {key}"} if key else {}, (key,) if key else (), proxy)


def _parsed(text: str) -> httpx2.URL | None:
    try:
        url = httpx2.URL(text.strip())
        return url if url.host else None  # reading the host decodes it, which can fail too
    except (httpx2.InvalidURL, ValueError):
        return None


def _key(given: object) -> str:
    """An empty argument keeps the environment's key from being sent."""
    source, key = (KEY_VARIABLE, os.environ.get(KEY_VARIABLE, "")) if given is None else ("api_key", given)
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]*", key := key.strip()):
        raise InvalidRequest(f"{source} must be ASCII text with no space or line ending inside it", "api_key")
    return key


def _proxy_for(url: httpx2.URL) -> httpx2.URL | None:
    """Never one for this machine: a proxy would take the address for its own, and would see the prompts."""
    proxies, host = getproxies_environment(), url.host.rstrip(".")
    if _is_local(host) or proxy_bypass_environment(url.netloc.decode(), proxies):
        return None
    exempt = [entry.strip() for entry in proxies.get("no", "").split(",")]
    if any(entry == "*" or _holds(entry, host) for entry in exempt):
        return None
    if not (named := proxies.get(url.scheme) or proxies.get("all")):
        return None
    proxy = _parsed(named if "://" in named else f"http://{named}")
    if proxy is None or proxy.scheme not in ("http", "https", "socks5", "socks5h"):
        raise InvalidRequest("the proxy in HTTP_PROXY, HTTPS_PROXY or ALL_PROXY must be like http://host:3128")
    return proxy


def _is_local(host: str) -> bool:
    with suppress(OSError, ValueError):
        host = socket.inet_ntoa(socket.inet_aton(host))  # such as 127.1
    networks = ("127.0.0.0/8", "0.0.0.0", "::1", "::", "::ffff:127.0.0.0/104")
    return f".{host}".endswith(".localhost") or any(_holds(network, host) for network in networks)


def _holds(entry: str, host: str) -> bool:
    """What Python leaves out of NO_PROXY's usual forms: a network, and a name that begins with a star."""
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    return entry.startswith("*.") and host.endswith(entry[1:].lower())
