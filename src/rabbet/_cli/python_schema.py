"""`--schema models.py:Invoice`. This runs the user's code, so only the command line does it, and never the server."""

import ast
import atexit
import gc
import hashlib
import re
import sys
import traceback
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from rabbet._core.errors import SchemaError
from rabbet._schemas.errors import suggestion
from rabbet._schemas.schema import Schema

_REFERENCE = re.compile(r"(.+\.py)(?:::?([\w.]*))?", re.DOTALL)


class ImportedSchema(Schema[Any]):
    def __init__(self, kind: object, code: str) -> None:
        super().__init__(kind)
        self.code = code  # a digest of the source, since no JSON Schema shows a validator


def read_schema(source: Path) -> Schema[Any]:
    """A JSON or YAML file, or a type in a Python file."""
    if not (found := _REFERENCE.fullmatch(str(source))):
        return Schema(source)
    file, name = Path(found[1]).expanduser(), found[2]
    module, code = _import(file)
    own = [key for key, each in vars(module).items() if getattr(each, "__module__", None) == module.__name__]
    types = [key for key in own if isinstance(vars(module)[key], type)]
    if not name:
        raise SchemaError(f"say which type in {file} is the schema, as in {file}:{types[-1] if types else 'Invoice'}")
    kind: object = module
    for each in name.split("."):
        if (kind := getattr(kind, each, None)) is None:
            raise SchemaError(f"{file} has no type named {name}{suggestion(name, types)}")
    return ImportedSchema(kind, code)


def _import(file: Path) -> tuple[ModuleType, str]:
    """As a module that can import its neighbours and its package. The digest covers those too."""
    try:
        source = file.read_bytes()
    except OSError as error:
        raise SchemaError(f"cannot read the schema {file}: {error.strerror}") from error
    path = file.resolve()
    packages = [*takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents)]
    root = (packages[-1] if packages else path).parent
    package = ".".join(folder.name for folder in reversed(packages))
    # Under a name of its own, since the file may be called `types.py`, and two schemas may both be in a `models.py`.
    module = ModuleType(f"_schema_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__, module.__package__ = str(path), package
    sys.modules[module.__name__] = module  # where Pydantic looks names up
    sys.path.append(str(root))  # last, so that no neighbour stands in for what rabbet imports later
    atexit.register(gc.unfreeze)  # `main` skips the last collection, which flushes files that this code leaves open
    known = set(sys.modules)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f", line {lines[-1]}" if lines else ""
        raise SchemaError(f"cannot import {file}{where}: {type(error).__name__}: {error!s:.300}") from error
    files = (Path(getattr(sys.modules[name], "__file__", None) or "") for name in sorted(sys.modules.keys() - known))
    own = [each for each in files if each.is_relative_to(root) and each.suffix == ".py" and not _is_installed(each)]
    code = [ast.unparse(ast.parse(each)) for each in (source, *map(Path.read_bytes, own))]  # comments do not count
    return module, hashlib.sha256("\0".join(code).encode()).hexdigest()


def _is_installed(file: Path) -> bool:
    """A virtual environment, Python itself or rabbet may lie in the user's folder."""
    others = (Path(__file__).parents[1], Path(ast.__file__).parent)
    return "site-packages" in file.parts or any(map(file.is_relative_to, others))
