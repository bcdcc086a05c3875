"""What is said of a file that llama.cpp does not take."""

import json

import pytest
from support.tiny_models import write_model

import rabbet


def altered(folder, old, new):
    path = write_model("qwen3.5", folder)
    path.write_bytes(path.read_bytes().replace(old, new))
    return path


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"qwen35", b"qwen\x1b9", r"unknown model architecture: 'qwen9'; .* upgrade rabbet"),
        (b"blk.1.attn_q.", b"blk.1.attn_z.", r"blk\.1\.attn_q\.weight.*rabbet pull"),
        (
            b"tokenizer.ggml.model",
            b"tokenizer.ggml.other",
            r"key not found in model: tokenizer\.ggml\.model.*rabbet pull",
        ),
    ],
)
def test_a_load_error_gives_the_reason_and_what_to_do(old, new, message, tmp_path):
    with pytest.raises(rabbet.ModelError, match=f"does not load: .*{message}"):
        rabbet.load(altered(tmp_path, old, new))


def test_a_blob_of_ollama_s_that_is_refused_is_named(tmp_path):
    (blob := tmp_path / "blobs" / f"sha256-{'a' * 64}").parent.mkdir()
    altered(tmp_path, b"ssm_dt.bias", b"ssm_dt.mine").rename(blob)
    (manifest := tmp_path / "manifests/host/library/qwen3.5/9b").parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"layers": [{"digest": f"sha256:{'a' * 64}"}]}))
    with pytest.raises(rabbet.ModelError, match=r"ssm_dt\.bias.*Ollama.*GGUF of qwen3\.5:9b .*rabbet pull"):
        rabbet.load(blob)
