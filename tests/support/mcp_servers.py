import json
import sys
from pathlib import Path

import psutil

SCRIPT = [sys.executable, "-S", str(Path(__file__).with_name("mcp_script.py"))]


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
