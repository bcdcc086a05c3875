"""Tells clients apart: for their shares of the server, and for what they may see."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import Scope

from rabbet._core.salt import check_salt
from rabbet._server.errors import Json


@dataclass(frozen=True)
class Client:
    name: str  # under which it gets its share
    tenant: str = ""  # names its key, where there are several. Tenants share no state


def client_of(scope: Scope, keys: Sequence[str], *, loopback: bool = False) -> Client | None:
    """None if a key is needed, and the request has none of them."""
    found = [index for index, key in enumerate(keys) if bears(scope, key)]
    if keys and not found:
        return None
    if len(keys) < 2:
        return Client(network_of(scope.get("client")) + (_program_of(scope) if loopback else ""))
    return Client(name := f"key {found[0]}", name)


def bears(scope: Scope, key: str) -> bool:
    scheme, _, sent = Headers(scope=scope).get("authorization", "").partition(" ")
    return hmac.compare_digest(sent.strip().encode("latin-1"), key.encode()) and scheme.lower() == "bearer"


def network_of(peer: tuple[str, int] | None) -> str:
    """An IPv4 address, or an IPv6 /64, in which one machine can take any address."""
    try:
        address = ipaddress.IPv6Address(host := peer[0] if peer else "")
    except ValueError:
        return host
    return str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))


def _program_of(scope: Scope) -> str:
    """On loopback all have one address. A program can lie in these, but then takes no more than it could without."""
    told = [Headers(scope=scope).get(name) for name in ("user-agent", "authorization", "x-forwarded-for")]
    return " " + hashlib.sha256(ascii(told).encode()).hexdigest()


def with_tenant_salt(body: Json, client: Client) -> Json:
    """With a `cache_salt` that no other tenant's request can have, whatever salt that one gives."""
    check_salt(own := body.get("cache_salt"))
    if not client.tenant:
        return body
    return body | {"cache_salt": hashlib.sha256(ascii((client.tenant, own)).encode()).hexdigest()}
