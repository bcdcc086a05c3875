"""Decides who may use the server: by the name that they call it, the page that they come from, and their key."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Callable, Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rabbet._core.errors import InvalidRequest
from rabbet._server.api import Client, HttpError
from rabbet._server.settings import Settings

ANY = "*"

_AUTHORITY = r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_.-]+))(?::(?P<port>[0-9]{1,5}))?"
_ORIGIN = rf"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<authority>{_AUTHORITY})/?"
_DEFAULT_PORTS = {"http": "80", "https": "443"}


class AccessControl:
    def __init__(self, app: ASGIApp, settings: Settings, refuse: Callable[[Scope, HttpError], Response]) -> None:
        self._app = app
        self._refuse = refuse
        self._settings = settings
        self._hosts = {read_host(host) for host in settings.hosts}
        self._origins = {read_origin(origin) for origin in settings.origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers, answer = Headers(scope=scope), self._app
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        allowed = origin if origin is not None and self._admits_origin(origin.lower(), host) else None
        if (self._settings.loopback or self._hosts) and not self._knows(host):
            message = "this server does not answer to that Host: start it with --allow-host NAME"
            answer = self._refuse(scope, HttpError(403, message, "host_not_allowed"))
        elif origin is not None and allowed is None:
            message = "pages from that Origin are not allowed: start it with --allow-origin URL"
            answer = self._refuse(scope, HttpError(403, message, "origin_not_allowed"))
        elif allowed and scope["method"] == "OPTIONS" and "access-control-request-method" in headers:
            answer = _preflight(headers)
        elif not self._admits_key(scope):
            answer = self._refuse(scope, _unauthorized("authorization" in headers or "x-api-key" in headers))
        await answer(scope, receive, _with_cors(allowed, send))

    def _admits_origin(self, origin: str, host: str) -> bool:
        if ANY in self._origins or origin in self._origins:
            return True
        # Anyone can point a name of theirs at this machine, and their page then looks like the server's own.
        trusted = self._knows(host) or bool(self._settings.api_keys)
        return trusted and origin in (f"http://{host}", f"https://{host}")

    def _knows(self, host: str) -> bool:
        """Whether no stranger can own this name."""
        if ANY in self._hosts:
            return True
        if not (found := re.fullmatch(_AUTHORITY, host)):
            return False
        name = _name_in(found)
        if name in self._hosts or name == "localhost" or name.endswith(".localhost"):
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or not self._settings.loopback
        except ValueError:
            return False

    def _admits_key(self, scope: Scope) -> bool:
        """Tells the routes who asks, in `state.client`, and in `state.operator` whether it is with the metrics key."""
        settings = self._settings
        client = client_of(scope, settings.api_keys, loopback=settings.loopback)
        operator = settings.metrics_key is not None and _has_key(scope, settings.metrics_key)
        scope["state"] = {**scope.get("state", {}), "client": client, "operator": operator}
        if scope["path"] == "/metrics" and settings.metrics_key:
            return operator or bool(settings.api_keys and client)
        return client is not None or is_public(scope["method"], scope["path"])


def client_of(scope: Scope, keys: Sequence[str], *, loopback: bool = False) -> Client | None:
    """None if a key is needed, and the request has none of them."""
    found = [index for index, key in enumerate(keys) if _has_key(scope, key)]
    if keys and not found:
        return None
    if len(keys) < 2:
        return Client(network_of(scope.get("client")) + (_program_of(scope) if loopback else ""))
    return Client(name := f"key {found[0]}", name)


def _has_key(scope: Scope, key: str) -> bool:
    """In OpenAI's header or in Anthropic's. One is enough, since some clients fill the other with a placeholder."""
    headers = Headers(scope=scope)
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    sent = [bearer if scheme.lower() == "bearer" else None, headers.get("x-api-key")]
    return any(hmac.compare_digest(each.strip().encode("latin-1"), key.encode()) for each in sent if each is not None)


def network_of(peer: tuple[str, int] | None) -> str:
    """An IPv4 address, or an IPv6 /64, in which one machine can take any address."""
    try:
        address = ipaddress.IPv6Address(host := peer[0] if peer else "")
    except ValueError:
        return host
    return str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))


def _program_of(scope: Scope) -> str:
    """On loopback all have one address. A program can lie in these, but then takes no more than it could without."""
    headers = Headers(scope=scope)
    sent = [headers.get(name) for name in ("user-agent", "authorization", "x-api-key", "x-forwarded-for")]
    return " " + hashlib.sha256(ascii(sent).encode()).hexdigest()


def read_host(text: str) -> str:
    """A host name as it is compared."""
    if text == ANY:
        return text
    bare_address = text.count(":") > 1 and not text.startswith("[")
    found = re.fullmatch(_AUTHORITY, (f"[{text}]" if bare_address else text).lower())
    if not found or found["port"]:
        raise InvalidRequest(f"{text!r} is not a host name: write one such as llm.internal, with no scheme or port")
    return _name_in(found)


def read_origin(text: str) -> str:
    """An origin as browsers write it."""
    if text == ANY:
        return text
    if not (found := re.fullmatch(_ORIGIN, text.lower())):
        raise InvalidRequest(f"{text!r} is not an origin: write one such as http://localhost:5173, with no path")
    origin = f"{found['scheme']}://{found['authority']}"
    return origin.removesuffix(f":{_DEFAULT_PORTS.get(found['scheme'])}")


def _name_in(authority: re.Match[str]) -> str:
    return str(authority["address"] or authority["name"]).removesuffix(".")


def is_public(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and (path in ("/", "/health") or path.startswith("/playground/"))


def _unauthorized(tried: bool) -> HttpError:
    needed = "an API key is needed: send the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
    message = "the API key is wrong" if tried else needed
    return HttpError(401, message, "invalid_api_key", headers={"WWW-Authenticate": 'Bearer realm="rabbet"'})


def _preflight(asked: Headers) -> Response:
    """Grants whichever headers are asked for, since each SDK adds its own."""
    granted = {"Access-Control-Allow-Methods": "GET, POST, DELETE", "Access-Control-Max-Age": "600"}
    if names := asked.get("access-control-request-headers"):
        granted["Access-Control-Allow-Headers"] = names
    if "access-control-request-private-network" in asked:
        granted["Access-Control-Allow-Private-Network"] = "true"
    return Response(status_code=204, headers=granted)


def _with_cors(origin: str | None, send: Send) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            headers.add_vary_header("Origin")
            if origin:
                headers["Access-Control-Allow-Origin"] = origin
                headers["Access-Control-Expose-Headers"] = "Retry-After, *"
        await send(message)

    return send_with_headers
