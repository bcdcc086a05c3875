"""The real server, on a thread of the test's own process."""

import asyncio
from contextlib import contextmanager
from types import SimpleNamespace

import uvicorn.server

from rabbet._server.serve import listen, serving_on_thread
from rabbet._server.settings import Settings

# uvicorn polls every 0.1 s, and waits as long again as it stops. Over hundreds of servers that is half a minute.
uvicorn.server.asyncio = SimpleNamespace(**vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 10)})


@contextmanager
def serving(model, api_key=None, **settings):
    """Gives the server's URL, without /v1."""
    keys = (api_key,) if api_key else ()
    settings = Settings(**{"name": "fake", "drain": 1, "api_keys": keys, **settings})
    with listen("127.0.0.1", 0) as listener, serving_on_thread(model, settings, listener):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
