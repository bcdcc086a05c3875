"""How long to wait before asking a server again, and when to stop."""

import asyncio
import random
import time

from rabbet._backends.remote.errors import ServerError

FIRST_PAUSE = 0.5  # seconds; each is twice the last
MAX_PAUSE = 16
MAX_RETRY_AFTER = 120
RETRIES = 5
RETRIES_IF_BUSY = 8


class Backoff:
    """For one request. No wait ends later than `timeout` seconds after the first try."""

    def __init__(self, timeout: float) -> None:
        self._deadline = time.monotonic() + timeout
        self._retries = 0

    async def wait(self, error: ServerError) -> bool:
        """False, without waiting, if no further try is in order."""
        allowed = RETRIES_IF_BUSY if error.busy else RETRIES
        if not error.retryable or self._retries >= allowed or error.retry_after > MAX_RETRY_AFTER:
            return False
        delay = min(FIRST_PAUSE * 2**self._retries, MAX_PAUSE)
        # Spread out, or the requests that were turned away together would come back together.
        pause = max(error.retry_after, delay / 2) + random.uniform(0, delay / 2)
        if time.monotonic() + pause > self._deadline:
            return False
        self._retries += 1
        await asyncio.sleep(pause)
        return True
