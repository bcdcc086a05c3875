import shutil
import subprocess
from importlib.metadata import version

import pytest

from rabbet._cli.app import dispatch


def test_the_version(capsys):
    assert not dispatch(["--version"])
    assert capsys.readouterr().out == f"rabbet {version('rabbet')}\n"


def printed(capsys, monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit) as ended:
        dispatch([])
    assert not ended.value.code
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "offered"),
    [("rabbet ch", ["chat"]), ("rabbet run m --temp", ["--temperature"]), ("rabbet chat m --overflow s", ["slide"])],
)
def test_a_shell_is_told_what_may_follow(capsys, monkeypatch, words, offered):
    line = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    assert printed(capsys, monkeypatch, _RABBET_COMPLETE="complete_bash", **line).split() == offered


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_takes_the_script(capsys, monkeypatch):
    script = printed(capsys, monkeypatch, _RABBET_COMPLETE="source_bash")
    assert "_rabbet_completion rabbet" in subprocess.check_output(["bash", "-c", f"{script}\ncomplete -p"], text=True)
