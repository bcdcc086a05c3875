"""One generation on the server, in as many tries as it takes to get one that begins."""

from collections.abc import Callable
from contextlib import suppress

from rabbet._backends.remote import ollama
from rabbet._backends.remote.backoff import Backoff
from rabbet._backends.remote.connection import Connection, encoded
from rabbet._backends.remote.errors import ServerError
from rabbet._backends.remote.reader import Reader, Stopped
from rabbet._backends.remote.request import Request
from rabbet._backends.remote.truncation import was_cut
from rabbet._core.errors import BackendError, SchemaError
from rabbet._core.events import Finish


async def generate(
    connection: Connection, request: Request, new_reader: Callable[[], Reader], on_refusal: Callable[[], None]
) -> Finish:
    """Once events have gone out a failure is final: whoever has shown them cannot take them back."""
    patience, address = Backoff(connection.timeout), connection.address
    while True:
        reader = new_reader()
        try:
            return await _read(connection, request, reader)
        except ServerError as complaint:
            if reader.posted:
                cause = address.quote(complaint.message)
                raise BackendError(f"{address.url} failed part of the way through the reply: {cause}") from None
            if request.is_ollama and (overflow := await ollama.overflow(connection, request.body, complaint)):
                raise overflow from None
            if request.mend(complaint):
                continue
            if request.blames_schema(complaint):
                if complaint.names_schema:
                    on_refusal()
                raise SchemaError(f"{address.url} refuses the schema: {address.quote(complaint.message)}") from None
            if not await patience.outlasts(complaint):
                raise


async def _read(connection: Connection, request: Request, reader: Reader) -> Finish:
    route, body = (
        (ollama.ROUTE, ollama.native_request(request.body)) if request.is_ollama else (request.route, request.body)
    )
    try:
        with suppress(Stopped):
            await connection.stream(route, encoded(body), reader.take)
    except (ServerError, BackendError):
        if reader.ending is None:  # or else only the count of tokens is lost
            raise
    finish = reader.finish()
    if reader.may_be_cut and "messages" in body and await was_cut(connection, route, body, finish.usage.prompt_tokens):
        raise await ollama.estimated_overflow(connection, body, finish.usage.prompt_tokens)
    return finish
