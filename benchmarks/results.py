"""Reads the output of `table`, for `chart` and `report`."""

import json
import statistics
import sys
from pathlib import Path

TITLES = {
    "records": "Records, one client",
    "clients-4": "Records, 4 clients",
    "clients-16": "Records, 16 clients",
    "batch": "Records, rabbet batch",
    "calls": "Tool calls",
    "agent": "An agent's ten steps",
    "document": "A record from 2,000 tokens",
    "rewrite": "Rewriting a text",
    "file": "Rewriting a file",
    "prose": "Prose",
    "other-records": "Records, four other schemas",
    "chats": "First token, 8 long chats",
}


def read_results(path: Path) -> tuple[str, dict[str, list[dict]], list[dict]]:
    """The model, each row's runs, and the CPU's limits in each run."""
    lines = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    models = {line["model"] for line in lines}
    if len(models) != 1:
        sys.exit(f"the results must be of one model, and these are of {len(models)}")
    rows = {row: runs for row in TITLES if (runs := [line for line in lines if line.get("row") == row])}
    return models.pop(), rows, [line["cpu"] for line in lines if "cpu" in line]


def median(runs: list[dict], figure: str) -> float | None:
    values = [run[figure] for run in runs if run.get(figure) is not None]
    return statistics.median(values) if values else None
