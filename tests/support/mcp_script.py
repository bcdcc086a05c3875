"""An MCP server of the 2025 protocol on stdio, which can misbehave. It imports little, so it starts at once."""

import json
import os
import signal
import subprocess
import sys
import time

ANYTHING = {"type": "object", "additionalProperties": True}
tools = dict.fromkeys(("give", "refuse", "facts", "die", "hang", "spawn", "learn"), ANYTHING)
tools |= json.loads(os.environ.get("MORE_TOOLS", "{}"))


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(value):
    return {"result": {"content": [{"type": "text", "text": json.dumps(value)}]}}


def call(name, arguments):
    if name == "give":
        return {"result": {"content": [], **arguments}}
    if name == "refuse":
        return {"error": {"code": -32000, "message": "no such port"}}
    if name == "facts":
        return text({"pid": os.getpid(), "env": dict(os.environ), "cwd": os.getcwd(), "args": sys.argv[1:]})  # noqa: PTH109
    if name == "spawn":  # which holds the server's output open
        return text(subprocess.Popen(["sleep", "100"]).pid)
    if name == "die":
        os._exit(3)
    if name == "hang":
        return None
    if name == "learn":
        tools[arguments["name"]] = ANYTHING
        send(method="notifications/tools/list_changed")
    return text([name, arguments])


def answer(method, parameters):
    if method == "initialize":
        about = {"capabilities": {"tools": {"listChanged": True}}, "serverInfo": {"name": "script", "version": "1"}}
        return {"result": {"protocolVersion": "2025-06-18", **about}}
    if method == "tools/list":
        start = int(parameters.get("cursor") or 0)
        page = [{"name": name, "inputSchema": schema} for name, schema in tools.items()][start : start + 4]
        return {"result": {"tools": page, **({"nextCursor": str(start + 4)} if start + 4 < len(tools) else {})}}
    if method == "tools/call":
        return call(parameters["name"], parameters.get("arguments", {}))
    return {"error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    if "stubborn" in sys.argv:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("\x1b[2Jstarting", file=sys.stderr)
    for request in map(json.loads, sys.stdin):
        if "id" in request and (reply := answer(request["method"], request.get("params") or {})):
            send(id=request["id"], **reply)
    if "stubborn" in sys.argv:
        time.sleep(100)
