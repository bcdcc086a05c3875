"""Adapters count in the plan, on the devices that llama.cpp puts them on."""

from contextlib import closing

import numpy as np
import pytest
from support.adapters import write_gguf_adapter
from support.fake_gpu import FakeGpu
from support.tiny_models import write_model

from rabbet._core.gguf_header import read_header
from rabbet._core.options import LoadOptions
from rabbet._engine.runtime import Feed
from rabbet._runtimes.llama_cpp.plan import HOST
from rabbet._runtimes.llama_cpp.planner import ModelParts, plan_model
from rabbet._runtimes.llama_cpp.runtime import LlamaRuntime

RANK = 2048  # so that an adapter outweighs its tiny model


def test_the_plan_holds_every_adapter_and_a_gpu_changes_no_logit(install, tmp_path):
    path, random, results = write_model("qwen3-moe", tmp_path), np.random.RandomState(0), []
    header, tensors = read_header(path), {}
    for name, shape in header.shapes.items():
        if name.endswith(("attn_q.weight", "ffn_up_exps.weight")):
            tensors[f"{name}.lora_a"] = random.standard_normal((*shape[:-2], RANK, shape[-1])) / 8
            tensors[f"{name}.lora_b"] = random.standard_normal((*shape[:-1], RANK))
    architecture = header.metadata["general.architecture"]
    adapters = {name: write_gguf_adapter(tmp_path / name, tensors, architecture, 32.0) for name in "ab"}
    (card,) = install(FakeGpu("GPU0", 2 << 30))
    for layers in (0, 2):
        options = LoadOptions(threads=1, context=256, gpu_layers=layers)
        with closing(LlamaRuntime(ModelParts([path], adapters=adapters), options)) as runtime:
            runtime.adapters.activate("b")
            results.append(runtime.decode([Feed(0, 0, range(40), [39])])[0][0].copy())
            added = runtime.plan.total - plan_model(ModelParts([path]), options).total
            assert added.total() >= 2 * sum(2 * values.size for values in tensors.values()) and added[HOST]
            assert runtime.plan.taken["GPU0"] == pytest.approx(card.used, rel=0.05)
    assert np.allclose(*results, atol=0.05) and not card.used
