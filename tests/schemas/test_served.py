"""The server reads a schema as the library does."""

import pytest
from support.requesting import post

PERSON = {"type": "object", "properties": {"name": {"type": "string"}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (PERSON | {"requried": ["name"]}, 'write "required"'),
        ({"name": "Ada", "age": 36}, "sample"),
        (PERSON | {"required": ["age"], "additionalProperties": False}, '"age" is required'),
    ],
)
@pytest.mark.parametrize("field", ["response_format", "tools"])
def test_a_mistake_is_a_400_that_names_its_field_and_cause(field, schema, cause):
    given = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}},
        "tools": [{"type": "function", "function": {"name": "add", "parameters": schema}}],
    }
    response = post(["{}"], **{field: given[field]})
    error = response.json()["error"]
    assert response.status_code == 400 and error["param"].startswith(field) and cause in error["message"]
