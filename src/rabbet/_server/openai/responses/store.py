"""One tenant's stored responses, in bounded memory.

A conversation is a linked list of items, and equal lists are the same object. So each response costs only what is new
in it, whether the client names the previous response, refers to its items or sends them all again.
"""

import hashlib
import json
import secrets
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from time import monotonic

from rabbet._core.salt import current_salt
from rabbet._openai.values import Json

_OVERHEAD = 360  # bytes that a node takes beside its data
_IN_USE = 24 * 3600  # seconds after its last use. For ever, clients that have left would crowd out the others
_REPEATED = ("instructions", "text", "tools")  # large, and mostly the same from one response to the next


@dataclass(frozen=True, slots=True)
class Encoded:
    """JSON, which as bytes has a size that can be counted."""

    key: str  # an output item's id, or else a digest
    data: bytes


@dataclass(eq=False, slots=True)
class _Node:
    key: str
    client: str  # who first needed it, and is charged for it
    data: bytes = b""
    needs: tuple["_Node", ...] = ()  # of a link, its item and the link before it
    holders: int = 0  # the nodes that need it
    used_at: float = field(default_factory=monotonic)

    @property
    def size(self) -> int:
        return _OVERHEAD + len(self.data)


@dataclass(frozen=True)
class Transcript:
    """A response's items, each with an id that names it at that place."""

    inputs: list[tuple[str, Encoded]]
    outputs: list[tuple[str, Encoded]]


class Store:
    """The least recently used response of whoever holds most gives way. Safe for threads."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        self._held: Counter[str] = Counter()  # bytes, by client
        self._responses: OrderedDict[str, _Node] = OrderedDict()  # the least recently used first
        self._by_client: dict[str, OrderedDict[str, None]] = {}  # their ids, in that order too
        self._nodes: dict[str, _Node] = {}  # those that responses need
        self._secret = secrets.token_bytes(16)  # or an id could be made from a guess, to see whether it was sent
        self._lock = threading.Lock()

    def encode(self, value: Json, key: str | None = None) -> Encoded:
        data = json.dumps(value, ensure_ascii=False).encode(errors="surrogatepass")
        # Or an item's id would tell whether it was sent under another salt too.
        return Encoded(key or self._digest("data", ascii(current_salt()).encode() + data), data)

    def add(self, response: Json, inputs: Sequence[Encoded], outputs: Sequence[Encoded], client: str = "") -> bool:
        """False, with nothing evicted, if it would not fit even alone."""
        repeated = self.encode({name: response[name] for name in _REPEATED})
        own = self.encode(response | dict.fromkeys(_REPEATED), response["id"])
        sizes = {each.key: _OVERHEAD + len(each.data) for each in (own, repeated, *inputs, *outputs)}
        if sum(sizes.values()) + _OVERHEAD * (1 + len(inputs) + len(outputs)) > self.limit:
            return False
        with self._lock:
            asked = self._link(inputs, self._intern(self._digest("start", b""), client, b""), client)
            needs = (self._intern(repeated.key, client, repeated.data), asked, self._link(outputs, asked, client))
            self._responses[own.key] = newest = self._create(own.key, client, own.data, needs)
            self._by_client.setdefault(client, OrderedDict())[own.key] = None
            while self.size > self.limit:
                self._release(self._next_to_go(newest))
        return True

    def response(self, response_id: str) -> Json | None:
        if not (node := self._use(response_id)):
            return None
        return {**json.loads(node.data), **json.loads(node.needs[0].data)}

    def transcript(self, response_id: str) -> Transcript | None:
        if not (node := self._use(response_id)):
            return None
        _, asked, answered = node.needs
        return Transcript(_items(asked), _items(answered, asked))

    def item(self, item_id: str) -> Encoded | None:
        with self._lock:
            node = self._nodes.get(item_id)
        if node and node.needs:
            node = node.needs[0]
        return Encoded(node.key, node.data) if node else None

    def remove(self, response_id: str) -> bool:
        with self._lock:
            if node := self._responses.get(response_id):
                self._release(node)
        return node is not None

    def _use(self, response_id: str) -> _Node | None:
        with self._lock:
            if node := self._responses.get(response_id):
                self._responses.move_to_end(response_id)
                self._by_client[node.client].move_to_end(response_id)
                node.used_at = monotonic()
            return node

    def _next_to_go(self, newest: _Node) -> _Node:
        oldest = next(iter(self._responses.values()))
        if monotonic() - oldest.used_at > _IN_USE:
            return oldest
        firsts = (self._responses[next(iter(ids))] for ids in self._by_client.values())
        return max((node for node in firsts if node is not newest), key=lambda node: self._held[node.client])

    def _link(self, items: Iterable[Encoded], last: _Node, client: str) -> _Node:
        """Appends to a list, which is known by its last link."""
        for item in items:
            key = self._digest("item", f"{item.key} {last.key}".encode())
            last = self._intern(key, client, b"", (self._intern(item.key, client, item.data), last))
        return last

    def _intern(self, key: str, client: str, data: bytes, needs: tuple[_Node, ...] = ()) -> _Node:
        if key not in self._nodes:
            self._nodes[key] = self._create(key, client, data, needs)
        return self._nodes[key]

    def _create(self, key: str, client: str, data: bytes, needs: tuple[_Node, ...]) -> _Node:
        for needed in needs:
            needed.holders += 1
        self._charge(client, (node := _Node(key, client, data, needs)).size)
        return node

    def _charge(self, client: str, size: int) -> None:
        self.size += size
        self._held[client] += size
        if not self._held[client]:
            del self._held[client]

    def _release(self, response: _Node) -> None:
        del self._responses[response.key], self._by_client[response.client][response.key]
        if not self._by_client[response.client]:
            del self._by_client[response.client]
        unheld = [response]
        while unheld:
            self._charge((node := unheld.pop()).client, -node.size)
            for needed in node.needs:
                needed.holders -= 1
                if not needed.holders:
                    unheld.append(self._nodes.pop(needed.key))

    def _digest(self, prefix: str, data: bytes) -> str:
        return f"{prefix}_{hashlib.blake2b(data, digest_size=16, key=self._secret).hexdigest()}"


def _items(link: _Node, after: _Node | None = None) -> list[tuple[str, Encoded]]:
    items = []
    while link.needs and link is not after:
        item, before = link.needs
        items.append((link.key, Encoded(item.key, item.data)))
        link = before
    return items[::-1]
