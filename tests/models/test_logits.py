"""Imported models compute what transformers computes, give or take their quantisation."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import checkpoints
from support.models import open_llama, weights

RECORDED = json.loads(Path(__file__).with_name("logits.json").read_bytes())
# Between the noise of each number type and the difference that an ignored option makes.
TOLERANCE = 0.03
COARSE_TOLERANCE = 0.3


def logits(path, tokens):
    with open_llama(path) as model:
        model.eval(tokens)
        return model.scores[: len(tokens)].copy()


def tiny_error(folder, variant):
    return np.abs(logits(weights(folder)[0], checkpoints.TOKENS)[-4:, :16] - RECORDED[variant]).max()


def test_smollm_agrees_with_transformers(smollm):
    recorded = RECORDED["smollm"]
    with open_llama(smollm) as model:
        assert model.tokenize(recorded["text"].encode(), special=True) == recorded["tokens"]
    ours = logits(smollm, recorded["tokens"])
    top_ids = np.array(recorded["top_ids"])
    errors = np.abs(np.take_along_axis(ours, top_ids, axis=1) - recorded["top_logits"])
    # Q8_0 costs a mean of about 0.3 on this small model. The same import kept in float16 is within 0.02 throughout.
    assert errors.mean() < 0.5
    assert errors.max() < 3
    assert (ours.argmax(axis=1) == top_ids[:, 0]).mean() > 0.9


@pytest.mark.parametrize("variant", checkpoints.VARIANTS)
def test_architecture_options_agree_with_transformers(tmp_path, variant):
    tolerance = COARSE_TOLERANCE if variant == "quantised" else TOLERANCE
    assert tiny_error(checkpoints.write_model(tmp_path / "m", **checkpoints.VARIANTS[variant]), variant) < tolerance


@pytest.mark.parametrize("variant", sorted(checkpoints.VARIANTS.keys() - {"plain"}))
def test_the_tolerance_would_notice_an_ignored_option(variant):
    assert np.abs(np.array(RECORDED[variant]) - RECORDED["plain"]).max() > COARSE_TOLERANCE


def test_smollm3_is_a_llama_up_to_its_fourth_layer(tmp_path):
    assert (
        tiny_error(checkpoints.write_model(tmp_path / "two", **checkpoints.SMOLLM3, rope_theta=1e4), "tied") < TOLERANCE
    )
    four = {"num_hidden_layers": 4, "rope_theta": 1e4, "tie_word_embeddings": True}
    llama = checkpoints.write_model(tmp_path / "llama", **four)
    smollm3 = checkpoints.write_model(tmp_path / "smollm3", **four | checkpoints.SMOLLM3, no_rope_layers=[1, 1, 1, 0])
    assert (
        np.abs(logits(weights(llama)[0], checkpoints.TOKENS) - logits(weights(smollm3)[0], checkpoints.TOKENS)).max()
        > TOLERANCE
    )


@pytest.mark.parametrize("storage", [{"dtype": "BF16"}, {"dtype": "F16"}, {"shards": 3}], ids=str)
def test_storage_does_not_matter(tmp_path, storage):
    assert tiny_error(checkpoints.write_model(tmp_path / "m", **storage), "plain") < COARSE_TOLERANCE


def test_tied_embeddings_may_be_stored_as_the_head(tmp_path):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    folder = checkpoints.write_model(tmp_path / "m", tie_word_embeddings=True, edit_weights=rename)
    assert tiny_error(folder, "tied") < TOLERANCE
