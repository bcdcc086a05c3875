from contextlib import ExitStack

import pytest
from support.mock_server import mock_server

import rabbet
from rabbet._backends.remote import backoff


@pytest.fixture(autouse=True)
def _no_key_and_short_pauses(monkeypatch):
    monkeypatch.delenv("RABBET_REMOTE_API_KEY", raising=False)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)  # every load would read it
    monkeypatch.setattr(backoff, "FIRST_PAUSE", 0.0002)


@pytest.fixture
def connect():
    """Starts a mock with these answers. Gives it, and a model on it."""
    with ExitStack() as stack:

        def start(*answers, owner="someone", card=None, pages=None, **options):
            mock = stack.enter_context(mock_server(*answers, owner=owner, card=card, pages=pages))
            return mock, stack.enter_context(rabbet.load(mock.url, **options))

        yield start
