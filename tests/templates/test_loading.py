import json

import pytest
from support.templates import CHATML, load, shown

from rabbet._core.errors import TemplateError
from rabbet._templates.loading import read_templates

MLC = {
    "conv_template": {
        "roles": {"user": "<|im_start|>user", "assistant": "<|im_start|>assistant"},
        "role_content_sep": "\n",
        "role_empty_sep": "\n",
        "seps": ["<|im_end|>\n"],
    }
}
NAMED = [{"name": "tool_use", "template": "{{ tools }}"}, {"name": "default", "template": CHATML}]
SOURCES = [CHATML, *(json.dumps(file, indent=2) for file in (MLC, {"chat_template": CHATML}, {"chat_template": NAMED}))]


@pytest.mark.parametrize("source", SOURCES)
def test_every_kind_is_read_from_text_or_from_a_file_saved_on_windows(source, tmp_path):
    path = tmp_path / "template"
    path.write_text(source, encoding="utf-8-sig", newline="\r\n")
    for given in (source, path, str(path)):
        assert shown(load(read_templates(given)[0]), "Hi") == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (CHATML.encode("utf-16"), "not UTF-8"),
        (b"", "neither Jinja nor"),
        (b'{"conv_template": {\n"seps": [,]}}', "malformed JSON.*line 2"),
        (b'{"chat_template": null}', "no conv_template"),
        (b'{"chat_template": []}', "default"),
    ],
)
def test_a_file_that_holds_no_template_is_refused(content, cause, tmp_path):
    if content is not None:
        (tmp_path / "template").write_bytes(content)
    with pytest.raises(TemplateError, match=cause):
        read_templates(tmp_path / "template")
