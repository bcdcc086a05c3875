"""`rabbet.testing.serve`"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from rabbet._chat.model import Model
from rabbet._pool.pool import ModelPool

_DRAIN = 5  # seconds


@contextmanager
def serve(
    model: Model | Mapping[str, Model] | ModelPool,
    *,
    port: int = 0,
    api_key: str | None = None,
    allow_origins: Iterable[str] = (),
) -> Iterator[str]:
    """Runs the real server on a thread for the length of a `with` block, and gives its URL, which ends in `/v1`.

    Args:
        model: One model, which answers to any name, or several by name.
        port: On 127.0.0.1. The default is any free one.
        api_key: A key that clients must send.
        allow_origins: Sites whose pages may call the server.
    """
    from rabbet._server.access_control import read_origin
    from rabbet._server.serve import listen, serving_on_thread
    from rabbet._server.settings import Settings

    origins = tuple(map(read_origin, [allow_origins] if isinstance(allow_origins, str) else allow_origins))
    settings = Settings(api_keys=() if api_key is None else (api_key,), origins=origins, drain=_DRAIN)
    models = ModelPool(model) if isinstance(model, Mapping) else model
    with listen("127.0.0.1", port) as listener, serving_on_thread(models, settings, listener):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
