"""Not run, but checked by mypy, for test_typing.py."""

from pathlib import Path
from typing import Annotated, Any, Literal, assert_type

from pydantic import BaseModel

import rabbet


class Cat(BaseModel):
    lives: int


class Dog(BaseModel):
    tricks: list[str]


Pet = Cat | Dog
Answer = Literal["yes", "no"]


async def values(model: rabbet.Model, chat: rabbet.Chat, unknown: object, maybe: rabbet.Schema[Cat] | None) -> None:
    assert_type(chat.send("?", schema=Cat).value, Cat)
    assert_type(chat.send("?", schema=list[Cat]).value, list[Cat])
    assert_type(chat.send("?", schema=Cat | Dog).value, Cat | Dog)
    assert_type(chat.send("?", schema=Cat | None, temperature=0).value, Cat | None)
    assert_type(chat.send("?", schema=Pet).value, Cat | Dog)
    assert_type(chat.send("?", schema=Literal["yes", "no"]).value, Answer)
    assert_type(chat.send("?", schema=Annotated[int, "an age"]).value, int)
    assert_type(chat.send("?", schema=rabbet.Schema(Pet)).value, Cat | Dog)
    assert_type((await chat.asend("?", schema=Answer)).value, Answer)
    assert_type(chat.stream("?", schema=Pet).reply.value, Cat | Dog)
    assert_type(chat.regenerate(schema=Answer).value, Answer)
    assert_type(model.complete("?", schema=Pet).value, Cat | Dog)
    async for _, reply in chat.map(["?"], schema=Pet):
        assert_type(reply, rabbet.Reply[Cat | Dog] | rabbet.RabbetError)

    assert_type(chat.send("?").value, Any)
    assert_type(chat.send("?", schema=None, regex="a").value, Any)
    assert_type(chat.send("?", schema={"type": "integer"}).value, Any)
    assert_type(chat.send("?", schema="contact.json").value, Any)
    assert_type(chat.send("?", schema="Cat").value, Any)  # a file, too
    assert_type(chat.send("?", schema=Path("contact.json")).value, Any)
    assert_type(chat.send("?", schema=rabbet.Schema("contact.json")).value, Any)
    chat.send("?", schema=unknown)
    chat.send("?", schema=maybe)

    model.chat(temperature="hot")  # type: ignore[arg-type]
