"""The results of a race, as JSON and as a table."""

from rich.table import Table
from rich.text import Text

from rabbet._bench.race import OURS, Result
from rabbet._bench.workloads import Json, Name

_TITLES: dict[Name, str] = {
    "records": "Valid records a second",
    "calls": "Tool calls a second",
    "agent": "Agent, steps a second",
    "clients": "Records, 4 clients",
    "document": "Record from a document",
    "prose": "Prose, tokens a second",
    "rewrite": "Rewrite, tokens a second",
    "file": "File, tokens a second",
    "chats": "First token, 8 chats",
}


def as_json(rows: dict[Name, dict[str, Result]], peak_memory: int | None) -> Json:
    return {"rows": {name: row_json(row) for name, row in rows.items()}, "peak_memory": peak_memory}


def as_table(rows: dict[Name, dict[str, Result]], peak_memory: int | None) -> Table:
    table = Table("", box=None, pad_edge=False)
    for server in next(iter(rows.values())):
        table.add_column(Text(server), overflow="fold")
    for name, row in rows.items():
        table.add_row(_TITLES[name], *(Text(_cell(name, result, row[OURS])) for result in row.values()))
    if peak_memory:
        table.add_row("Peak memory", f"{peak_memory >> 20:,} MiB")
    return table


def row_json(row: dict[str, Result]) -> Json:
    return {
        "servers": {server: result.json() for server, result in row.items()},
        "speedup": {server: row[OURS].times_as_fast_as(result) for server, result in row.items() if server != OURS},
    }


def _cell(name: Name, result: Result, ours: Result) -> str:
    if result.refusal:
        return f"refused: {result.refusal}"
    if result.rate is None:
        speed = "none valid" if result.unit == "valid" else "no tokens reported"
    elif name == "document":
        speed = f"{1 / result.rate:,.1f} s"
    else:
        speed = f"{1000 / result.rate:,.0f} ms" if name == "chats" else f"{result.rate:,.2f}"
    if result is not ours and (ratio := ours.times_as_fast_as(result)):
        speed += f" (rabbet {ratio:.2f}x)"
    tally = result.tally
    right = f"{tally['right']}/{tally['fields']}"
    if result.unit == "valid":
        return f"{speed}\n{tally['valid']}/{tally['requests']} valid, {right} right"
    return f"{speed}\n{right} words right" if tally["fields"] else speed
