"""How the benchmarks start rabbet and llama-server."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict

from rabbet._bench.child import RABBET_SERVE, ServerProcess, started
from rabbet._bench.client import Client
from rabbet._bench.race import OURS, connected
from rabbet._core.options import LoadOptions
from rabbet._models.resolve import resolve
from rabbet._runtimes.llama_cpp import disk_cache
from rabbet._runtimes.llama_cpp.context import capacity_of
from rabbet._runtimes.llama_cpp.planner import ModelParts
from rabbet._runtimes.llama_cpp.runtime import LlamaRuntime

MODEL, QUICK_MODEL = "HuggingFaceTB/SmolLM3-3B:Q4_K_M", "HuggingFaceTB/SmolLM2-360M-Instruct"
TUNING_LOADS = 3  # a measurement that other programs disturb is dropped, and made again by the next load


def parser_for(description: str, *, peer: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if peer:
        parser.add_argument("peer", nargs="?", help="the llama-server program; without it, rabbet runs alone")
    parser.add_argument("--model", default=MODEL, help=f"default: {MODEL}")
    parser.add_argument("--quick", dest="model", action="store_const", const=QUICK_MODEL, help=f"use {QUICK_MODEL}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--context", type=int, default=8192, help="for every server")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds `gguf`, the model's file."""
    arguments = parser.parse_args()
    arguments.gguf = resolve(arguments.model).weights[0]
    return arguments


def tune(arguments: argparse.Namespace) -> dict:
    """The settings that rabbet will run with. A server that had to measure them would count that in its peak memory."""
    options = LoadOptions(threads=arguments.threads, context=arguments.context)
    for _ in range(TUNING_LOADS):
        with closing(LlamaRuntime(ModelParts([arguments.gguf]), options)) as runtime:
            costs, general = runtime.capacity.costs, capacity_of(runtime.weights, context=1, cells=1).costs
            settings = {"repacked": runtime.weights.repacked, "kernel": str(runtime.kernel), "costs": asdict(costs)}
    if costs == general and disk_cache.enabled():
        sys.exit("the machine is too busy to time the model: end other programs, or set RABBET_TUNE=0 to race untuned")
    return settings


def rabbet_command(arguments: argparse.Namespace) -> list[str]:
    return [*RABBET_SERVE, str(arguments.gguf), f"--threads={arguments.threads}", f"--context={arguments.context}"]


@contextmanager
def running(
    flags: dict[str, list[str]], arguments: argparse.Namespace
) -> Iterator[tuple[list[Client], list[ServerProcess]]]:
    """A fresh server for each name in `flags`, warmed up. All but rabbet are llama-servers."""
    gguf, threads, context = str(arguments.gguf), str(arguments.threads), str(arguments.context)
    ours = rabbet_command(arguments)
    peer = [arguments.peer, "--model", gguf, "--threads", threads, "--ctx-size", context]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(started(name, [*(ours if name == OURS else peer), *more]))
            for name, more in flags.items()
        ]
        yield stack.enter_context(connected([process.server for process in processes])), processes
