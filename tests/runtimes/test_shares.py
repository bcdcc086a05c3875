"""How a pool's budget is divided. The large models are only headers."""

from collections import Counter

import pytest
from support.fake_gpu import FakeGpu
from support.large_models import write_large_model
from support.tiny_models import write_model

from rabbet._core.options import LoadOptions
from rabbet._runtimes.llama_cpp import planner
from rabbet._runtimes.llama_cpp.plan import HOST
from rabbet._runtimes.llama_cpp.planner import ModelParts
from rabbet._runtimes.llama_cpp.shares import Budget, Demand

GIB = 1 << 30


@pytest.fixture
def large(tmp_path):
    return Demand(ModelParts((write_large_model("qwen3-14b", tmp_path),)), LoadOptions())


def test_the_default_context_is_planned_from_the_budget(large, install):
    shares = {size: Budget(size * GIB, use_gpus=True).share(large, []) for size in (10, 12, 64)}
    assert shares[10].context < shares[12].context < shares[64].context == 40960
    assert all(share.size <= Counter({HOST: size * GIB}) for size, share in shares.items())


def test_a_share_leaves_room_for_others_that_fit_and_for_no_others(large, install, tmp_path):
    small, budget = (
        Demand(ModelParts((write_model("plain", tmp_path),)), LoadOptions()),
        Budget(14 * GIB, use_gpus=True),
    )
    assert budget.share(large, [small]).size + budget.share(small, [large]).size <= budget.limits
    assert budget.share(large, [large]) == budget.share(large, [])
    roomy = Budget(26 * GIB, use_gpus=True)
    assert 2 * roomy.share(large, [large]).size[HOST] <= 26 * GIB


def test_a_gpu_is_shared_and_no_model_leaves_it_for_another_s_sake(large, install):
    def on_gpu(size):
        install(FakeGpu("GPU0", size * GIB))
        budget = Budget(64 * GIB, use_gpus=True)
        share = budget.share(large, [large])
        return large.plan(share.free).all_on_gpus, share.size + share.size <= budget.limits

    assert (on_gpu(24), on_gpu(16)) == ((True, True), (True, False))


def test_without_a_given_budget_a_model_that_is_too_large_runs_alone(large, install, monkeypatch):
    monkeypatch.setattr(planner.PROCESS_BUDGET, "_free", lambda: 4 * GIB)
    monkeypatch.setattr(planner.PROCESS_BUDGET, "reservations", [])
    budget = Budget(None, use_gpus=True)
    assert budget.share(large, []).size == budget.limits == Counter({HOST: 3 * GIB})
