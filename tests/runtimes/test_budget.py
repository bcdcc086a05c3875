"""Several models in one memory budget. The system is made to report the same free memory throughout."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.fake_gpu import FakeGpu
from support.fakes import runtime_of
from support.large_models import write_large_model
from support.tiny_models import write_model

import rabbet
from rabbet._core.options import LoadOptions
from rabbet._engine.runtime import Feed
from rabbet._runtimes.llama_cpp.plan import HOST
from rabbet._runtimes.llama_cpp.planner import PROCESS_BUDGET, MemoryBudget, ModelParts, plan_model
from rabbet._runtimes.llama_cpp.runtime import LlamaRuntime

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def path(tmp_path):
    return write_model("plain", tmp_path)


def load(path, budget, **options):
    return closing(
        LlamaRuntime(ModelParts([path]), LoadOptions(**{"threads": 1, "context": 512, **options}), budget=budget)
    )


def test_a_second_model_does_not_count_the_first_one_s_mapped_weights_as_free(smollm, install):
    """The 135M's weights take 140 MiB, and its cache and buffers 30 to 60. No idle chat is given room."""
    budget, options = MemoryBudget(lambda: 300 * MIB), {"context": 512, "cache_memory": 18 * MIB}
    alone = plan_model(ModelParts([smollm]), LoadOptions(**options), budget=budget)
    with load(smollm, budget, **options) as first:
        beside = plan_model(ModelParts([smollm]), LoadOptions(**options), budget=budget)
        mapped = first.weights.mapped_bytes
    if not mapped > 100 * MIB:
        pytest.skip("this CPU repacks Q8_0 weights, so the system counts them")
    assert alone.fits and not beside.fits and alone.spare - beside.spare >= mapped
    assert plan_model(ModelParts([smollm]), LoadOptions(**options), budget=budget) == alone


def test_only_weights_that_are_used_in_place_are_reserved(path, install):
    install(FakeGpu("GPU0", 2 * GIB))
    with load(path, MemoryBudget(), gpu_layers=0) as on_cpu, load(path, MemoryBudget(), gpu_layers=-1) as on_gpu:
        footprint = on_cpu.plan.footprint
        assert on_cpu.weights.mapped_bytes == pytest.approx(sum(footprint.weights) + footprint.embeddings, 0.01)
        assert on_gpu.weights.mapped_bytes <= footprint.embeddings + MIB / 100  # as the log rounds
        assert on_gpu.plan.total["GPU0"] > sum(footprint.weights)


def test_a_default_context_is_shorter_beside_another_model(path, install, tmp_path):
    large, budget = write_large_model("qwen3-14b", tmp_path), MemoryBudget(lambda: 16 * GIB)
    with load(path, budget):
        beside = plan_model(ModelParts([large]), LoadOptions(), budget=budget)
    assert beside.context < plan_model(ModelParts([large]), LoadOptions(), budget=budget).context == 40960


def test_what_a_model_would_need_is_what_it_then_holds(path, install):
    budget = MemoryBudget(lambda: GIB)
    planned = plan_model(ModelParts([path]), LoadOptions(context=512), budget=budget)
    assert planned.fits and planned.total[HOST] > path.stat().st_size and not budget.reservations
    with load(path, budget) as runtime:
        assert runtime.plan.total == planned.total and budget.reservations == [runtime.reservation]
    assert not budget.reservations and budget.available().reserved == 0


def test_offloaded_state_is_not_counted_twice(path, install):
    with load(path, budget := MemoryBudget(lambda: GIB)) as runtime:
        runtime.decode([Feed(0, 0, range(100))])
        before, state = budget.available().reserved, runtime.save(0)
        assert budget.available().reserved == before - len(state)  # which the system now counts
        del state
        assert budget.available().reserved == before


def test_a_model_reserves_no_more_than_there_is(path, install):
    with load(path, budget := MemoryBudget(lambda: GIB), cache_memory=64 * GIB):
        assert GIB / 2 < budget.available().reserved <= GIB


def test_loads_at_once_do_not_plan_for_the_same_memory(path, install):
    budget = MemoryBudget(lambda: GIB)
    with ThreadPoolExecutor(2) as pool:
        loads = list(pool.map(load, [path] * 2, [budget] * 2))
    with loads[0] as one, loads[1] as other:
        assert sorted(bool(runtime.plan.free.reserved) for runtime in (one, other)) == [False, True]


def test_a_load_that_fails_holds_nothing(path, install):
    install(FakeGpu("GPU0", 8 * GIB, limit=MIB))
    with pytest.raises(rabbet.ModelError, match="failed to allocate"):
        load(path, budget := MemoryBudget(), gpu_layers=-1, context=8192)
    assert not budget.reservations and not budget.loading.locked()


def test_models_share_the_process_s_budget_until_they_are_closed(path):
    with rabbet.load(path, threads=1, context=512) as model:
        reservation = runtime_of(model).reservation
        assert reservation in PROCESS_BUDGET.reservations
    assert reservation not in PROCESS_BUDGET.reservations
