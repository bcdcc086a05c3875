"""Holds docs/internals/turn.md to the way that a plain turn really takes."""

import re
import sys
import threading
from pathlib import Path

import rabbet

PAGE = Path(__file__).parents[2] / "docs/internals/turn.md"
PACKAGE = Path(rabbet.__file__).parent


def test_a_plain_turn_enters_the_documented_files_in_their_order(smollm):
    steps = re.findall(r"^\d+\. `(\S+\.py)`, from `(\w+\.\w+)`", PAGE.read_text(), re.MULTILINE)
    wanted, entered = {(str(PACKAGE / path), name): (path, name) for path, name in steps}, []

    def note(frame, event, _):
        if event == "call" and (step := wanted.pop((frame.f_code.co_filename, frame.f_code.co_qualname), None)):
            entered.append(step)

    threading.setprofile(note)  # for the engine's thread, which starts as the model loads
    try:
        with rabbet.load(smollm, context=256) as model:
            sys.setprofile(note)
            model.chat().send("Name a colour.", max_tokens=4, temperature=0)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert entered == steps and len(steps) == 15


def test_a_plain_turn_enters_no_file_that_is_for_schemas_or_tools():
    files = set()
    with rabbet.testing.scripted(["Hi.", "Red."]) as model:
        (chat := model.chat()).send("Hello.")
        sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
        try:
            chat.send("Name a colour.")
        finally:
            sys.setprofile(None)
    assert PACKAGE / "_chat/turn_loop.py" in files
    assert not [file for file in files if file.is_relative_to(PACKAGE / "_schemas")]
    assert files.isdisjoint(PACKAGE / name for name in ["_chat/validation.py", "_backends/local/guards.py"])
