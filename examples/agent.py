"""A shopkeeper's assistant, which looks up stock and asks before it orders more.

python examples/agent.py [MODEL] [QUESTION]
"""

import sys
from typing import Annotated, Literal

from pydantic import Field

import rabbet

Fruit = Literal["apples", "pears", "plums"]
stock = {"apples": 12, "pears": 0, "plums": 47}


def count_stock(fruit: Fruit) -> str:
    """Tells how many of a fruit the shop has."""
    return f"The shop has {stock[fruit]} {fruit}."


def place_order(fruit: Fruit, amount: Annotated[int, Field(ge=1, le=100)]) -> str:
    """Orders new fruit from the farm.

    Args:
        amount: How many to order.
    """
    stock[fruit] += amount
    return f"Ordered {amount} {fruit}."


def approve(call: rabbet.ToolCall) -> bool | str:
    if call.name == "count_stock":
        return True
    print(f"Allow {call.name} with {call.arguments}? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() == "y" or "the shopkeeper said no"


def main(
    name: str = "HuggingFaceTB/SmolLM2-360M-Instruct", question: str = "How many plums does the shop have?"
) -> None:
    with rabbet.load(name, context=2048) as model:
        chat = model.chat(system="You help in a fruit shop.", tools=[count_stock, place_order], approve=approve)
        # A model this small seldom calls a tool unprompted, so its first call is required.
        options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tool_rounds": 3}
        for event in chat.stream(question, temperature=0, max_tokens=100, **options):
            match event:
                case rabbet.ToolResult(call, text):
                    print(f"[{call.name} {call.arguments}: {text}]")
                case rabbet.TextDelta(text):
                    print(text, end="", flush=True)
        print()


if __name__ == "__main__":
    main(*sys.argv[1:])
