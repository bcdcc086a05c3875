import pytest

from rabbet import SchemaError
from rabbet._constraints.matcher import BYTES


def test_a_grammar_with_too_many_symbols_is_refused_in_one_plain_line():
    names = [f"r{index}" for index in range(66_000)]
    rules = "".join(f'{name}: "a" {name} | "b"\n' for name in names)
    with pytest.raises(SchemaError, match=r"enforced: it is too large: its grammar has more than 65,000 symbols$"):
        BYTES.start(f"start: {' | '.join(names)}\n{rules}")
