"""Imports that go through llama.cpp's quantiser."""

import numpy as np
import pytest
from gguf import GGUFReader, LlamaFileType, dequantize
from support import checkpoints
from support.models import files_in, open_llama, resolve_error, stored_sizes, weights

from rabbet._models.importer import convert
from rabbet._models.names import QUANTS
from rabbet._runtimes.llama_cpp import quantiser

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}  # K-quants take rows of 256.


@pytest.fixture
def publish(hub, tmp_path):
    return lambda **overrides: hub.add_folder("Org/M", checkpoints.write_model(tmp_path / "m", **WIDE | overrides))


def tensors(name):
    return {tensor.name: tensor for tensor in GGUFReader(weights(name)[0]).tensors}


def logits(name):
    with open_llama(weights(name)[0]) as model:
        model.eval(checkpoints.TOKENS)
        return model.scores[: len(checkpoints.TOKENS)].ravel().copy()


def test_a_tag_is_a_model_of_its_own_and_leaves_only_its_gguf(publish, hub, home):
    publish(dtype="BF16", **checkpoints.SMOLLM3)
    found = tensors("Org/M:q4_k_m")
    assert files_in(home) == ["M-Q4_K_M.gguf", "entry.json"]
    types = [found[f"{name}.weight"].tensor_type.name for name in ("blk.0.attn_q", "token_embd", "output_norm")]
    assert types == ["Q4_K", "Q6_K", "F32"]
    assert np.corrcoef(logits("Org/M:Q4_K_M"), logits("Org/M"))[0, 1] > 0.97
    assert list(stored_sizes()) == ["Org/M:Q4_K_M", "Org/M:Q8_0"]
    hub.requests = 0
    assert weights("Org/M:Q4_K_M") != weights("Org/M")
    assert hub.requests == 0


def test_the_quantiser_sees_the_weights_unrounded(publish):
    # Float16 would flush this to zero.
    publish(dtype="BF16", edit_weights=lambda stored: stored["lm_head.weight"].fill(2.0**-40))
    output = tensors("Org/M:BF16")["output.weight"]
    assert (dequantize(output.data, output.tensor_type) == 2.0**-40).all()


def test_rows_that_fit_no_block_stay_float16(publish):
    publish(intermediate_size=50)
    assert tensors("Org/M:Q4_K_M")["blk.0.ffn_down.weight"].tensor_type.name == "F16"


def test_every_tag_names_a_file_type():
    assert {f"MOSTLY_{quant}" for quant in QUANTS} <= LlamaFileType.__members__.keys()


def test_a_failure_is_named_and_leaves_nothing(publish, home):
    publish(edit_weights=lambda stored: stored["model.layers.0.mlp.up_proj.weight"].fill(1e30))
    assert "quantized data validation failed" in resolve_error("Org/M:Q4_0")
    assert files_in(home) == []


def test_ctrl_c_ends_the_quantiser(publish, monkeypatch, home):
    publish()
    children = []
    start, quantise = quantiser.subprocess.Popen, quantiser.quantise

    def record(*arguments, **options):
        children.append(start(*arguments, **options))
        return children[-1]

    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(quantiser.subprocess, "Popen", record)
    monkeypatch.setattr(convert, "quantise", lambda *arguments: quantise(*arguments[:-1], interrupt))
    with pytest.raises(KeyboardInterrupt):
        weights("Org/M:Q4_K_M")
    assert children[-1].returncode is not None
    assert not {"unfinished", "M-Q4_K_M.gguf"} & set(files_in(home))
