"""HTTP: JSON goes out, and JSON, a stream of it or a `ServerError` comes back."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from urllib.parse import urljoin

import httpx2

from rabbet._backends.remote.address import Address
from rabbet._backends.remote.backoff import Backoff
from rabbet._backends.remote.errors import NO_ANSWER, ServerError, read_retry_after
from rabbet._core.errors import BackendError, InvalidRequest, ModelError
from rabbet._openai.values import Json

MAX_JSON = 32 << 20  # bytes in a body, or in one event of a stream
_CONNECT_TIMEOUT = 10
_LINGER = 1  # seconds for a stream to close after its last event, which lets the connection be used again


class Connection:
    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        self.timeout = timeout
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=4)
        try:
            transport = httpx2.AsyncHTTPTransport(limits=limits, proxy=address.proxy)
        except ImportError:
            raise ModelError(
                "a SOCKS proxy needs the package socksio: install it, or add the host to NO_PROXY"
            ) from None
        # With a transport of its own the client chooses no proxy by itself. It follows no redirect either.
        self._http = httpx2.AsyncClient(
            transport=transport,
            headers={**address.headers, "Content-Type": "application/json"},
            timeout=httpx2.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT)),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def ask(self, route: str, body: Json | None = None) -> Json:
        """A GET, if there is no body. Those are for discovery, where no answer means a wrong address."""
        backoff = Backoff(self.timeout)
        while True:
            try:
                return await self.ask_once(route, body)
            except ServerError as error:
                if (body is None and error.status == NO_ANSWER) or not await backoff.wait(error):
                    raise

    async def ask_once(self, route: str, body: Json | None = None) -> Json:
        async with self._response(route, body) as response:
            return self._object(await _whole(response))

    async def stream(self, route: str, body: Json, take: Callable[[Json], None]) -> None:
        async with self._response(route, body) as response:
            kind = response.headers.get("Content-Type", "").lower()
            if "ndjson" in kind:
                async for line in _lines(response):
                    take(self._object(line))
                return
            if "text/event-stream" not in kind:
                take(self._object(await _whole(response)))  # some gateways never stream
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as lingering:
                    async for event in httpx2.EventSource(response, MAX_JSON):
                        if event.data.strip() == "[DONE]":
                            lingering.reschedule(asyncio.get_running_loop().time() + _LINGER)
                        elif event.data:
                            take(self._object(event.data))

    @asynccontextmanager
    async def _response(self, route: str, body: Json | None) -> AsyncIterator[httpx2.Response]:
        """The library's errors are not chained to ours, since they can quote what the server sent."""
        url = urljoin(f"{self.address.url}/", route)
        content = None if body is None else _encoded(body)
        try:
            async with self._http.stream("GET" if content is None else "POST", url, content=content) as response:
                if not response.is_success:
                    raise await _read_error(response)
                yield response
        except (httpx2.ReadTimeout, httpx2.WriteTimeout):
            raise BackendError(f"{self.address.url} timed out: it was silent for {self.timeout:g} s") from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            way = f" through the proxy {proxy.netloc.decode()}" if (proxy := self.address.proxy) else ""
            raise ServerError(NO_ANSWER, f"cannot connect{way}: {str(error) or 'timed out'}") from None
        except (httpx2.HTTPError, OSError) as error:
            raise ServerError(NO_ANSWER, f"the connection broke: {str(error) or type(error).__name__}") from None

    def _object(self, text: str | bytes) -> Json:
        if isinstance(payload := _decoded(text), list):  # some servers list their models so
            return {"data": payload}
        if not isinstance(payload, dict):
            raise BackendError(f"{self.address.url} does not answer in JSON as OpenAI's API does: is that its root?")
        if payload.get("error") or payload.get("object") == "error":
            raise ServerError.of(payload)
        return payload


def _encoded(body: Json) -> bytes:
    try:
        return json.dumps(body, ensure_ascii=False, allow_nan=False, default=_plain).encode(errors="replace")
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"the request cannot be sent as JSON: {error}") from error


def _plain(value: object) -> object:
    """Template variables may hold NumPy's numbers."""
    if item := getattr(value, "item", None):
        return item()
    raise TypeError(f"it holds a {type(value).__name__}")


def _decoded(text: str | bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


async def _whole(response: httpx2.Response) -> bytes:
    body = bytearray()
    async for part in response.aiter_bytes():
        body += part
        if len(body) > MAX_JSON:
            raise BackendError(f"the server's answer is larger than {MAX_JSON >> 20} MiB")
    return bytes(body)


async def _lines(response: httpx2.Response) -> AsyncIterator[bytes]:
    """The library's own would also split at Unicode's line breaks, which JSON may hold as they are."""
    rest = b""
    async for part in response.aiter_bytes():
        *lines, rest = (rest + part).split(b"\n")
        if len(rest) > MAX_JSON:
            raise BackendError(f"a line of the server's answer is longer than {MAX_JSON >> 20} MiB")
        for line in filter(bytes.strip, lines):
            yield line
    if rest.strip():
        yield rest


async def _read_error(response: httpx2.Response) -> ServerError:
    if 300 <= (status := response.status_code) < 400:
        return ServerError(status, f"a redirect to {response.headers.get('Location')}, which is not followed")
    body = await _whole(response)
    is_page = body.lstrip().startswith(b"<")
    payload = _decoded(body) or (response.reason_phrase if is_page or not body else body.decode(errors="replace"))
    error = ServerError.of(payload, status)
    error.retry_after = read_retry_after(response.headers.get("Retry-After", ""))
    return error
