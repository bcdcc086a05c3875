"""A shopkeeper's assistant, which looks up stock and asks before it orders more.

python examples/agent.py [MODEL] [QUESTION]
"""

import sys
from typing import Annotated, Literal

from pydantic import BaseModel, Field

import rabbet

Fruit = Literal["apples", "pears", "plums"]
stock = {"apples": 12, "pears": 0, "plums": 47}


class Answer(BaseModel):
    message: str


def count_fruit(fruit: Fruit) -> str:
    """Tells how many of a fruit the shop has."""
    return f"The shop has {stock[fruit]} {fruit}."


def order_fruit(fruit: Fruit, amount: Annotated[int, Field(ge=1, le=100)]) -> str:
    """Orders new fruit from the farm.

    Args:
        amount: How many to order.
    """
    stock[fruit] += amount
    return f"Ordered {amount} {fruit}."


def approve(call: rabbet.ToolCall) -> bool | str:
    if call.name == "count_fruit":
        return True
    print(f"Allow {call.name} with {call.arguments}? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() == "y" or "the shopkeeper said no"


def main(
    name: str = "HuggingFaceTB/SmolLM2-360M-Instruct", question: str = "How many plums does the shop have?"
) -> None:
    with rabbet.load(name, context=2048) as model:
        chat = model.chat(system="You help in a fruit shop.", tools=[count_fruit, order_fruit], approve=approve)
        # A larger model needs only `chat.send(question)`. One this small must be told when to call and when to answer.
        options = {"max_tokens": 100}
        chat.send(question, tool_choice="required", parallel_tool_calls=False, max_tool_rounds=0, **options)
        stream = chat.stream(tool_choice="none", schema=Answer, include_schema_in_prompt=False, **options)
        for event in stream:  # runs the waiting call first
            if isinstance(event, rabbet.ToolResult):
                print(f"[{event.call.name} {event.call.arguments}: {event.text}]")
        print(stream.reply.value.message if stream.reply.valid else stream.reply.text)


if __name__ == "__main__":
    main(*sys.argv[1:])
