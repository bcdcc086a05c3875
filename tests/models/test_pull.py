"""Pulling, listing and removing, against a fake hub."""

import errno
import json
import subprocess
import sys
from pathlib import Path

import pytest
from gguf import GGUFWriter
from huggingface_hub import constants, hf_hub_download
from support import checkpoints
from support.fake_hub import COMMIT
from support.models import files_in, resolve_error, stored_sizes, weights

from rabbet._cli import models as commands
from rabbet._core.errors import ModelError
from rabbet._models.importer.tensors import write_header
from rabbet._models.resolve import remove, resolve

PARTS = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]


@pytest.fixture(autouse=True)
def repos(hub, tmp_path):
    hub.repos["Org/M-GGUF"] = {name: b"GGUF" + name.encode() for name in ["m-Q4_K_M.gguf", "m-Q2_K.gguf", *PARTS]}
    hub.add_folder("Org/Tiny", checkpoints.write_model(tmp_path / "tiny", shards=2))


@pytest.fixture
def start_pull():
    processes = []

    def start(name, prelude=""):
        code = f"{prelude}\nfrom rabbet._cli.models import pull\npull({name!r})"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen([sys.executable, "-c", code], text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_a_stored_model_costs_no_request_under_any_of_its_names(hub):
    (path,) = weights("org/m-gguf")
    assert path.read_bytes() == b"GGUFm-Q4_K_M.gguf"
    hub.requests = 0
    for name in ("Org/M-GGUF", "Org/M-GGUF:q4_k_m", "hf.co/Org/M-GGUF:Q4_K_M", "https://huggingface.co/Org/M-GGUF"):
        assert weights(name) == (path,)
    assert hub.requests == 0


def test_the_default_does_not_depend_on_what_is_stored():
    weights("Org/M-GGUF:Q2_K")
    assert weights("Org/M-GGUF")[0].name == "m-Q4_K_M.gguf"


def test_a_split_model_comes_whole(hub):
    assert [path.read_bytes()[4:].decode() for path in weights("Org/M-GGUF:Q8_0")] == PARTS == hub.downloads


def test_a_safetensors_repository_leaves_only_its_gguf(hub, home):
    (path,) = weights("Org/Tiny")
    assert files_in(home) == ["Tiny-Q8_0.gguf", "entry.json"]
    assert "Q4_K_M" in resolve_error("Org/Tiny:IQ1_S")
    hub.requests = 0
    assert weights("Org/Tiny") == weights("Org/Tiny:q8_0") == (path,)
    assert hub.requests == 0


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    hub.add_folder("Org/Other", checkpoints.write_model(tmp_path / "other", model_type="mamba"))
    assert "GGUF repository" in resolve_error("Org/Other")
    assert hub.downloads == ["config.json"]


def test_hub_failures_name_their_cause(hub, home):
    hub.gated.add("Org/Tiny")
    hub.repos["Org/Empty"] = {"README.md": b"hello"}
    hub.repos["Org/Fake"] = {"m.gguf": b"<html>"}
    del hub.repos["Org/M-GGUF"][PARTS[1]]
    assert "gated" in resolve_error("Org/Tiny")
    assert "neither a GGUF" in resolve_error("Org/Empty")
    assert "not a GGUF" in resolve_error("Org/Fake")
    assert f"lacks the file {PARTS[1]}" in resolve_error("Org/M-GGUF:Q8_0")
    assert resolve_error("Org/Nope").startswith("there is no file or folder Org/Nope, and the hub has no repository")
    assert files_in(home) == []


def test_without_a_network_the_stored_tags_are_offered(hub, monkeypatch):
    weights("Org/M-GGUF:Q2_K")
    hub.stop()
    message = resolve_error("Org/M-GGUF")
    assert "the connection to the hub failed" in message
    assert message.endswith("the store has Org/M-GGUF:Q2_K")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in resolve_error("Org/M-GGUF")


def test_a_failed_download_keeps_the_finished_parts(hub):
    hub.refused.add(PARTS[1])
    assert "403" in resolve_error("Org/M-GGUF:Q8_0")
    assert stored_sizes() == {}
    hub.refused.clear()
    assert len(weights("Org/M-GGUF:Q8_0")) == 2
    assert hub.downloads == PARTS


@pytest.mark.parametrize("step", ["huggingface_hub.file_download.http_get", "rabbet._models.importer.tensors.quantize"])
def test_a_full_disk_is_named_and_freed(home, monkeypatch, step):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(step, fail)
    assert "No space left on device" in resolve_error("Org/Tiny")
    assert files_in(home) == []


def test_a_killed_download_is_not_a_model_and_is_taken_up_again(hub, home, start_pull):
    hub.stall_on = PARTS[1]
    process = start_pull("Org/M-GGUF:Q8_0")
    assert hub.stalled.wait(60)
    process.kill()
    process.wait()
    assert stored_sizes() == {}
    hub.proceed.set()
    parts = weights("Org/M-GGUF:Q8_0")
    assert hub.downloads == [*PARTS, PARTS[1]]
    assert files_in(home) == ["entry.json", *(part.name for part in parts)]


def test_a_killed_import_is_not_a_model_and_the_next_pull_sweeps_it(home, start_pull):
    die_on_first_tensor = "import os, gguf\ngguf.quantize = lambda *_: os._exit(9)"
    assert start_pull("Org/Tiny", die_on_first_tensor).wait() == 9
    assert stored_sizes() == {}
    assert files_in(home)
    assert not list(home.rglob("*.gguf"))
    weights("Org/M-GGUF")
    assert files_in(home) == ["entry.json", "m-Q4_K_M.gguf"]


def test_pulls_at_the_same_time_download_once_and_spare_each_other(hub, start_pull):
    hub.stall_on = "m-Q4_K_M.gguf"
    first = start_pull("Org/M-GGUF")
    assert hub.stalled.wait(60)
    second = start_pull("Org/M-GGUF:Q4_K_M")
    assert "Waiting for another process" in second.stderr.readline()
    weights("Org/M-GGUF:Q2_K")
    hub.proceed.set()
    (first_out, progress), (second_out, _) = first.communicate(), second.communicate()
    assert first_out == second_out == f"{weights('Org/M-GGUF')[0]}\n"
    assert "Downloading m-Q4_K_M.gguf" in progress
    assert hub.downloads == ["m-Q4_K_M.gguf", "m-Q2_K.gguf"]


@pytest.mark.parametrize("kept", [6, 200, 0.5, -40])
def test_a_gguf_that_is_cut_short_is_never_reported_as_pulled(hub, tmp_path, capsys, kept):
    [imported] = weights("Org/Tiny")
    whole = imported.read_bytes()
    cut = whole[: int(len(whole) * kept) if kept == 0.5 else kept]
    hub.repos |= {"Org/Whole": {"m.gguf": whole}, "Org/Cut": {"m.gguf": cut}}
    assert "cut short" in resolve_error("Org/Cut") and "Org/Cut" not in str(stored_sizes())
    for name in ("Org/Whole", "Org/Tiny"):
        [stored] = weights(name)
        stored.write_bytes(cut)
        with pytest.raises(ModelError, match="cut short"):
            commands.pull(str(stored))
        commands.pull(name)
        assert stored.read_bytes() == whole and "fetching it again" in capsys.readouterr().err


def test_a_damaged_projector_costs_the_weights_nothing(hub, tmp_path):
    header = GGUFWriter(None, "clip")
    header.add_clip_has_vision_encoder(True)
    write_header(tmp_path / "mmproj", header)
    whole = hub.repos["Org/M-GGUF"]["mmproj-F16.gguf"] = (tmp_path / "mmproj").read_bytes()
    [stored] = weights("Org/M-GGUF")
    projector = stored.with_name("mmproj-F16.gguf")
    projector.write_bytes(whole[:30])
    hub.refused.add(projector.name)
    with pytest.raises(ModelError, match="403"):
        commands.pull("Org/M-GGUF")
    assert stored.read_bytes() == b"GGUFm-Q4_K_M.gguf"
    hub.refused.clear()
    commands.pull("Org/M-GGUF")
    assert (stored.read_bytes(), projector.read_bytes()) == (b"GGUFm-Q4_K_M.gguf", whole)
    assert hub.downloads == [stored.name, projector.name, projector.name]


def test_a_damaged_model_gives_way_to_what_its_repository_has_now(hub):
    weights("Org/M-GGUF")[0].write_bytes(b"")
    hub.repos["Org/M-GGUF"] = {"m-Q8_0.gguf": b"GGUF anew"}
    commands.pull("Org/M-GGUF")
    assert weights("Org/M-GGUF")[0].read_bytes() == b"GGUF anew" and list(stored_sizes()) == ["Org/M-GGUF:Q8_0"]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.with_name("entry.json").write_text("{")])
def test_a_damaged_entry_is_pulled_again(hub, damage):
    damage(weights("Org/M-GGUF")[0])
    assert weights("Org/M-GGUF")[0].is_file()
    assert hub.downloads == ["m-Q4_K_M.gguf"] * 2


def test_format_1_opens_and_a_newer_one_is_refused(hub, home):
    # Written out in full: users' stores look like this, whatever later releases write.
    folder = home / "models" / "a-b-q4_0-be891aa3da0d"
    folder.mkdir(parents=True)
    (folder / "b.gguf").write_bytes(b"GGUF")
    manifest = {"format": 1, "name": "a/b:Q4_0", "aliases": ["a/b"], "revision": COMMIT, "weights": ["b.gguf"]}
    (folder / "entry.json").write_text(json.dumps(manifest))
    assert weights("a/b") == (folder / "b.gguf",)
    (folder / "entry.json").write_text('{"format": 2}')
    assert "upgrade rabbet" in resolve_error("a/b")
    assert hub.requests == 0


def test_list_shows_names_that_rm_takes(home, tmp_path, capsys):
    for name in ("Org/M-GGUF:Q8_0", "Org/Tiny", "tiny"):
        commands.pull(name)
    capsys.readouterr()
    commands.list_models()
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names == [str(tmp_path / "tiny"), "Org/M-GGUF:Q8_0", "Org/Tiny:Q8_0"]
    for name in names:
        commands.remove(name)
    assert capsys.readouterr().out == ""
    assert files_in(home) == []
    assert (tmp_path / "tiny" / "config.json").exists()


def test_rm_takes_the_printed_path_and_a_folder_that_is_gone(home, tmp_path):
    remove(str(weights("Org/M-GGUF")[0]))
    weights("tiny")
    (tmp_path / "tiny").rename(tmp_path / "moved")
    remove("tiny")
    assert files_in(home) == []


def test_rm_leaves_alone_what_is_not_rabbets(hub, tmp_path):
    cached = Path(hf_hub_download("Org/M-GGUF", "m-Q4_K_M.gguf", revision=COMMIT))
    resolve("Org/M-GGUF", verify=True)
    assert hub.downloads == ["m-Q4_K_M.gguf"]
    remove("Org/M-GGUF")
    with pytest.raises(ModelError, match="not in rabbet's store"):
        remove(str(cached))
    assert cached.read_bytes() == b"GGUFm-Q4_K_M.gguf"


def test_a_head_under_a_models_name_is_known_by_its_header(hub, home, tmp_path):
    write_header(tmp_path / "head", GGUFWriter(None, "dflash"))
    hub.repos["Org/Head"] = {"M-DSpark-Q8_0.gguf": (tmp_path / "head").read_bytes()}
    assert "is a draft head, not a model" in resolve_error("Org/Head")
    assert files_in(home) == []
