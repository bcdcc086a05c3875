"""Where rabbet keeps what it can make again."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

_KEY_BYTES = 32


def home() -> Path:
    return Path(os.environ.get("RABBET_HOME") or platformdirs.user_cache_dir("rabbet")).expanduser().absolute()


def installation_key() -> bytes | None:
    """A secret that is made on first use. None where the folder cannot be written."""
    path = home() / "state.key"
    with suppress(OSError):
        if len(key := path.read_bytes()) == _KEY_BYTES:
            return key
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:  # readable by its owner alone
            file.write(secrets.token_bytes(_KEY_BYTES))
        return Path(file.name).replace(path).read_bytes()
    return None
