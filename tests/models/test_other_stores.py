"""Short names, and the models of Ollama, LM Studio and Hugging Face's cache."""

import hashlib
import json
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download
from support.checkpoints import write_model
from support.fake_hub import COMMIT
from support.models import resolve_error, weights
from support.tiny_models import write_model as write_gguf
from support.vision_checkpoints import write_projector

import rabbet
from rabbet._cli.app import dispatch
from rabbet._models import store
from rabbet._models.resolve import remove, resolve


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def in_ollama(name, root=None, **layers):
    root, blobs, listed = root or Path.home() / ".ollama/models", {}, []
    for kind, content in layers.items():
        digest = hashlib.sha256(content).hexdigest()
        blobs[kind] = put(root / "blobs" / f"sha256-{digest}", content)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    put(root / "manifests" / name, json.dumps({"schemaVersion": 2, "layers": listed}).encode())
    return blobs


def listed(capsys):
    capsys.readouterr()
    assert not dispatch(["list"])
    return {line.split()[0]: " ".join(line.split()[3:]) for line in capsys.readouterr().out.splitlines()}


def test_a_stored_model_answers_to_its_short_name(hub):
    hub.repos["Org/Owl-GGUF"] = {
        "o-Q4_K_M.gguf": b"GGUF four",
        "o-Q8_0.gguf": b"GGUF eight",
        "o-F16.gguf": b"GGUF sixteen",
    }
    eight = weights("Org/Owl-GGUF:Q8_0")
    assert {weights(name) for name in ("Owl-GGUF", "owl", "owl:q8_0")} == {eight}
    weights("Org/Owl-GGUF:F16")
    assert "could be Org/Owl-GGUF:F16 or Org/Owl-GGUF:Q8_0" in resolve_error("owl")
    assert weights("Org/Owl-GGUF") == weights("owl") != eight  # the repository's default
    assert remove("owl:f16") == "Org/Owl-GGUF:F16"
    assert put(Path("owl").absolute(), b"GGUF here") == weights("owl")[0]


def test_a_folder_found_by_its_short_name_is_imported_again_if_it_has_changed(tmp_path):
    before = weights(write_model(tmp_path / "runs" / "tuned"))[0].read_bytes()
    write_model(tmp_path / "runs" / "tuned", rope_theta=5.0)
    assert weights("tuned")[0].read_bytes() != before


def test_an_unknown_name_gets_suggestions(hub):
    hub.repos["Org/Barn-Owl-7B"] = {"o-Q8_0.gguf": b"GGUF owl"}
    weights("Org/Barn-Owl-7B")
    for name in ("barn-ole-7b", "barn", "baarn", "Org/Barn-Ole-7B", "Ogr/Barn-Owl-7B"):
        assert resolve_error(name).endswith("; did you mean Org/Barn-Owl-7B:Q8_0?")
    assert "did you mean" not in resolve_error("lark") + resolve_error("Org/Barn-Owl-7B:Q2_K")


def test_ollama_s_models_go_by_its_names(tmp_path, capsys, monkeypatch):
    projector = write_projector(tmp_path / "p.gguf", "gemma3").read_bytes()
    owl = in_ollama("registry.ollama.ai/library/owl3.2/latest", model=b"GGUF a", projector=projector, license=b"Free")
    small = in_ollama("registry.ollama.ai/library/owl3.2/0.5b", model=b"GGUF b")
    own = in_ollama("registry.ollama.ai/ada/lark/latest", model=b"GGUF c")
    pulled = in_ollama("hf.co/Org/M-GGUF/Q4_K_M", model=b"GGUF d")
    in_ollama("registry.ollama.ai/library/tuned/latest", model=b"GGUF a", adapter=b"GGUF e")
    in_ollama("registry.ollama.ai/library/owl/cloud")
    in_ollama("registry.ollama.ai/library/gone/latest", model=b"GGUF f")["model"].unlink()
    put(Path.home() / ".ollama/models/manifests/registry.ollama.ai/library/owl3.2/.DS_Store", b"\0\xff")
    names = ["hf.co/Org/M-GGUF:Q4_K_M", "ada/lark:latest", "owl3.2:0.5b", "owl3.2:latest"]
    assert listed(capsys) == dict.fromkeys(names, "Ollama")
    assert [weights(name)[0] for name in names] == [each["model"] for each in (pulled, own, small, owl)]
    assert resolve("owl3.2").projector == owl["projector"] and weights("ada/lark") == (own["model"],)
    in_ollama("registry.ollama.ai/library/tuned/base", model=b"GGUF a")
    assert "has an adapter" in resolve_error("tuned") and "not one GGUF" in resolve_error("owl:cloud")
    assert weights("tuned:base") == (owl["model"],)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "moved"))
    in_ollama("registry.ollama.ai/library/wren/7b", tmp_path / "moved", model=b"GGUF g")
    assert list(listed(capsys)) == ["wren:7b"]


def test_ollama_s_newer_layout_wins_and_gives_the_build_for_llama_cpp(capsys):
    root, listing, files = Path.home() / ".ollama/models", [], {}
    for runner, form in [("mlx", "safetensors"), ("ggml", "gguf"), ("llamacpp", "gguf")]:
        files[runner] = in_ollama("registry.ollama.ai/library/owl/7b", model=f"GGUF {runner}".encode())["model"]
        manifest = (root / "manifests/registry.ollama.ai/library/owl/7b").read_bytes()
        put(root / f"blobs/sha256-{(digest := hashlib.sha256(manifest).hexdigest())}", manifest)
        listing.append({"digest": f"sha256:{digest}", "runner": runner, "format": form})
    in_ollama("registry.ollama.ai/library/owl/7b", model=b"GGUF stale")
    put(root / "manifests-v2/ollama.com/library/owl/7b", json.dumps({"manifests": listing}).encode())
    put(root / "manifests-v2/ollama.com/ada/lark/latest", manifest)
    assert list(listed(capsys)) == ["ada/lark:latest", "owl:7b"]
    assert weights("owl:7b") == weights("lark") == (files["llamacpp"],)
    (root / f"blobs/sha256-{digest}").unlink()
    assert weights("owl:7b") == (files["ggml"],)


@pytest.mark.parametrize(
    "place", [".lmstudio/models", ".cache/lm-studio/models", "pointed/models", "set/models", "chosen"]
)
def test_lm_studio_s_models_are_found_wherever_it_keeps_them(place, monkeypatch, capsys):
    home, folder = Path.home(), Path.home() / place / "Org/Owl-GGUF"
    parts = tuple(put(folder / f"owl-Q8_0-0000{part}-of-00002.gguf", b"GGUF") for part in (1, 2))
    put(folder / "owl-F16-00001-of-00002.gguf", b"GGUF")
    put(folder / "downloading_owl-Q4_K_M.gguf.part", b"GGUF")
    projector = write_projector(folder / "mmproj-F16.gguf", "gemma3")
    if place == "pointed/models":
        put(home / ".lmstudio-home-pointer", f"{home / 'pointed'}\r\n".encode())
    if place == "set/models":
        monkeypatch.setenv("LMSTUDIO_HOME", str(home / "set"))
    (home / ".lmstudio").mkdir(exist_ok=True)
    if place == "chosen":
        put(home / ".lmstudio/settings.json", json.dumps({"downloadsFolder": str(home / place)}).encode())
    assert listed(capsys) == {"Org/Owl-GGUF:Q8_0": "LM Studio"}
    assert resolve("Org/Owl-GGUF").paths == resolve("owl").paths == (*parts, projector)


def test_a_gguf_in_hugging_face_s_cache_runs_in_place_until_it_is_pulled(hub, tmp_path, monkeypatch):
    hub.repos["Org/M-GGUF"] = {"m-Q8_0.gguf": write_gguf("plain", tmp_path).read_bytes()}
    cached = Path(hf_hub_download("Org/M-GGUF", "m-Q8_0.gguf", revision=COMMIT))
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with rabbet.load("Org/M-GGUF", context=64, threads=1) as model:
            assert model.complete("Hi", max_tokens=1).usage.completion_tokens
    assert weights("Org/M-GGUF") == (cached,) and not store.entries()
    assert resolve("Org/M-GGUF", verify=True).weights == weights("Org/M-GGUF") != (cached,)
    assert remove("m") == "Org/M-GGUF:Q8_0" and cached.is_file()


def test_safetensors_in_that_cache_are_imported_without_the_hub(hub, tmp_path, monkeypatch, capsys):
    hub.repos["Org/M"] = {path.name: path.read_bytes() for path in write_model(tmp_path / "model").iterdir()}
    for name in hub.repos["Org/M"]:
        hf_hub_download("Org/M", name, revision=COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert listed(capsys) == {"Org/M": "Hugging Face's cache, not yet imported"}
    assert weights("Org/M") == weights("m") and listed(capsys) == {"Org/M:Q8_0": ""}


def test_rm_never_deletes_another_program_s_files(capsys):
    blob = in_ollama("registry.ollama.ai/library/owl/latest", model=b"GGUF")["model"]
    file = put(Path.home() / ".lmstudio/models/Org/M/m-Q8_0.gguf", b"GGUF")
    before = sorted(Path.home().rglob("*"))
    for name, cause in [("owl", "to Ollama"), ("Org/M", "to LM Studio"), (blob, "not in"), (file.parent, "not in")]:
        assert dispatch(["rm", str(name)]) == 1 and cause in capsys.readouterr().err
    assert sorted(Path.home().rglob("*")) == before
