"""A small MCP server, for the guide "Use MCP servers". It speaks on its standard input and output."""

from typing import Literal

from mcp.server.mcpserver import MCPServer

Fruit = Literal["apples", "pears", "plums"]
stock = {"apples": 12, "pears": 0, "plums": 47}
server = MCPServer("shop")


@server.tool()
def count_fruit(fruit: Fruit) -> int:
    """Tells how many of a fruit the shop has in stock."""
    return stock[fruit]


@server.tool()
def order_fruit(fruit: Fruit, amount: int) -> str:
    """Orders more fruit from the farm."""
    stock[fruit] += amount
    return f"Ordered {amount} {fruit}."


if __name__ == "__main__":
    server.run()
