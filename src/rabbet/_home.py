"""Where rabbet keeps what it can make again."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    return Path(os.environ.get("RABBET_HOME") or platformdirs.user_cache_dir("rabbet")).expanduser().absolute()
