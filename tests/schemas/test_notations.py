"""A model is told how to write dates, or the grammar makes another date of the notation that it starts to copy."""

from datetime import date, datetime, time, timedelta

import pytest
from support.fakes import recording_prompts

import rabbet
from rabbet.testing import scripted

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant\n"
NOTATIONS = {date: "as YYYY-MM-DD,", time: "as HH:MM:SS", datetime: "as YYYY-MM-DDTHH:MM:SS", timedelta: "ISO 8601"}


@pytest.mark.parametrize("kind", NOTATIONS)
def test_a_schema_names_only_the_notations_that_it_has(kind):
    told = rabbet.Schema(list[kind | None]).compiled.instruction
    assert [each for each, notation in NOTATIONS.items() if notation in told] == [kind]


def test_other_schemas_get_no_note():
    schema = {"properties": {"format": {"const": "date", "description": '"format": "date"'}}}
    assert rabbet.Schema(schema).compiled.instruction.endswith("}\n\n")


@pytest.mark.parametrize("template", [TURNS, "{{ tools | tojson }}" + TURNS])
def test_a_tool_with_a_date_has_the_note_in_its_description(template, tmp_path):
    def book(day: date) -> str:
        """Books a room."""

    def cancel(number: int) -> str:
        """Cancels it."""

    (path := tmp_path / "chat.jinja").write_text(template)
    model = scripted(["Hello."], chat_template=path)
    prompts = recording_prompts(model)
    model.chat(tools=[book, cancel]).send("Hello.")
    assert "Books a room. In JSON, write dates as YYYY-MM-DD" in prompts[0] and prompts[0].count("YYYY") == 1
