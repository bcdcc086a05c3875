"""Fine-tunes as they lie on disk."""

import shutil

import pytest
from support import checkpoints
from support.models import files_in, resolve_error, stored_sizes, weights

from rabbet._core.errors import ModelError
from rabbet._core.gguf_header import read_header
from rabbet._models.names import shown_name
from rabbet._models.resolve import remove


def test_a_folder_takes_a_tag_and_each_is_a_model_of_its_own(tmp_path, hub, home):
    folder = checkpoints.write_model(
        tmp_path / "runs" / "v1.5", hidden_size=256, intermediate_size=256, num_hidden_layers=1
    )
    (path,) = weights("runs/v1.5:q4_k_m")
    assert (path.name, read_header(path).metadata["general.file_type"]) == ("v1.5-Q4_K_M.gguf", 15)
    written = path.stat().st_mtime_ns
    assert weights("./runs/v1.5/:Q4_K_M") == weights(tmp_path / "runs" / "v1.5:Q4_K_M") == (path,)
    assert path.stat().st_mtime_ns == written
    assert weights("runs/v1.5:Q8_0") == weights(folder) != (path,)
    assert list(stored_sizes()) == [str(folder), f"{folder}:Q4_K_M"]
    assert hub.requests == 0

    assert remove("runs/v1.5:q8_0") == str(folder)
    with pytest.raises(ModelError, match=r"the store has .*v1\.5:Q4_K_M"):
        remove("runs/v1.5")
    shutil.rmtree(folder)
    assert remove("runs/v1.5:q4_k_m") == f"{folder}:Q4_K_M"
    assert files_in(home) == []


def test_a_dot_does_not_cut_the_served_name(tmp_path):
    (tmp_path / "qwen2.5-ft").mkdir()
    served = {
        "./qwen2.5-ft": "qwen2.5-ft",
        "./qwen2.5-ft:Q4_K_M": "qwen2.5-ft:Q4_K_M",
        "./qwen2.5-ft/:Q4_K_M": "qwen2.5-ft:Q4_K_M",
        "./qwen2.5-7b": "qwen2.5-7b",
        "./qwen2.5-7b.gguf": "qwen2.5-7b",
    }
    assert {model: shown_name(model) for model in served} == served


def test_a_wrong_tag_lists_the_right_ones(tmp_path):
    checkpoints.write_model(tmp_path / "m")
    assert "cannot import to Q4: " in resolve_error("m:Q4")
    assert "Q4_K_M" in resolve_error("m:latest")
    assert "there is no file or folder ./gone:Q4_K_M" in resolve_error("./gone:Q4_K_M")
    (tmp_path / "m.gguf").write_bytes(b"GGUF....")
    assert "only a folder of safetensors or a repository takes a tag" in resolve_error("m.gguf:Q4_K_M")


def test_a_colon_may_be_part_of_a_name(tmp_path):
    checkpoints.write_model(tmp_path / "m")
    assert weights(checkpoints.write_model(tmp_path / "m:F16"))[0].name == "m:F16-Q8_0.gguf"


def test_a_clone_of_ggufs_does_not_hide_its_repositorys_tags(tmp_path, hub):
    (tmp_path / "Org" / "M").mkdir(parents=True)
    hub.repos["Org/M"] = {"m-Q4_0.gguf": b"GGUF of a model"}
    assert weights("Org/M:Q4_0")[0].name == "m-Q4_0.gguf"


def test_what_a_trainer_leaves_is_explained(tmp_path, hub):
    checkpoint = checkpoints.write_model(tmp_path / "out" / "checkpoint-500")
    assert f"name a checkpoint, such as {checkpoint}" in resolve_error("out")
    (checkpoint / "tokenizer.json").unlink()
    assert "save_pretrained" in resolve_error(checkpoint)
    (checkpoint / "model.safetensors").rename(checkpoint / "adapter_model.safetensors")
    checkpoints.write_json(checkpoint / "adapter_config.json", {})
    hub.add_folder("Org/Lora", checkpoint)
    for name in (checkpoint, "Org/Lora"):
        assert "--adapter" in resolve_error(name)
