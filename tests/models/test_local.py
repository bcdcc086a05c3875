import subprocess
import sys
from pathlib import Path

import pytest
from support.models import resolve_error, weights


def gguf(path: Path) -> Path:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"GGUF....")
    return path


def test_a_gguf_is_known_by_its_magic_and_used_in_place(tmp_path, home):
    blob = gguf(tmp_path / "blobs" / "sha256-0123")
    assert weights("blobs/sha256-0123") == weights(blob) == (blob,)
    assert not home.exists()


def test_the_tilde_expands(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    path = gguf(tmp_path / "user" / "m.gguf")
    assert weights("~/m.gguf") == (path,)


def test_any_part_names_the_whole_and_a_missing_part_is_named(tmp_path):
    parts = tuple(gguf(tmp_path / f"m-0000{n}-of-00003.gguf") for n in (1, 2, 3))
    assert [weights(part) for part in parts] == [parts] * 3
    parts[1].unlink()
    assert "m-00002-of-00003.gguf is missing" in resolve_error(parts[0])


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (b"<html>", "not a GGUF"), (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS")],
)
def test_a_file_that_is_no_gguf(tmp_path, content, cause):
    (tmp_path / "m.gguf").write_bytes(content)
    assert cause in resolve_error("m.gguf")


@pytest.mark.parametrize("name", ["models/x.gguf", "./a/b", "/no/such", "a/b/c", "~nobody0/x", "llama", Path("a/b")])
def test_a_mistyped_path_never_reaches_the_hub(hub, name):
    assert resolve_error(name).startswith(f"there is no file or folder {name}")
    assert hub.requests == 0


def test_an_empty_name_is_not_the_working_directory():
    assert "empty" in resolve_error("")


def test_a_folder_of_ggufs_suggests_one(tmp_path):
    path = gguf(tmp_path / "ggufs" / "m.gguf")
    assert str(path) in resolve_error("ggufs")


def test_resolving_a_file_imports_nothing_heavy(tmp_path):
    gguf(tmp_path / "m.gguf")
    code = "import sys; from rabbet._models.resolve import resolve; resolve('m.gguf'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"huggingface_hub", "gguf", "tokenizers", "safetensors", "llama_cpp"} & set(modules)
