"""Anthropic's Messages API."""

from rabbet._server.anthropic import protocol, routes
from rabbet._server.anthropic.errors import write_error
from rabbet._server.api import Api, Route
from rabbet._server.generation.fields import with_checks
from rabbet._server.settings import Settings


def create_api(_: Settings) -> Api:
    table = [
        Route("POST", "/v1/messages", routes.create, protocol.MessagesRequest, protocol.MessagesReply,
              "Answers a conversation, as Anthropic's API does", event=protocol.MessagesEvent | protocol.MessagesError),
        Route("POST", "/v1/messages/count_tokens", routes.count_tokens, protocol.MessagesRequest,
              protocol.MessagesTokenCount, "Counts the tokens of a message's prompt"),
    ]  # fmt: skip
    checked = [with_checks(route, "messages", "output_config.format") for route in table]
    return Api(checked, write_error, protocol.MessagesError)
