"""Pools of tiny real models."""

import asyncio
import gc
import shutil
import weakref

import psutil
import pytest
from support.fakes import runtime_of
from support.tiny_models import write_model
from support.vision_checkpoints import write_idefics

import rabbet
from rabbet import BackendError, InvalidRequest, ModelError, ModelPool, TemplateError
from rabbet._models.resolve import remove, resolve
from rabbet.testing import scripted

MIB = 1 << 20


@pytest.fixture
def paths(tmp_path):
    plain = write_model("plain", tmp_path)
    return [shutil.copy(plain, tmp_path / f"{name}.gguf") for name in "abc"]


def loaded(pool):
    return [name for name, facts in pool.describe().items() if facts["loaded"]]


def room_for_two(paths):
    pool = ModelPool(paths, threads=1)
    return int(2.5 * pool._budget._least_size(pool._members["a"].demand)[0].total())


def test_models_load_on_first_use_and_make_room_for_each_other(paths):
    with ModelPool(paths, memory=room_for_two(paths), threads=1) as pool:
        assert pool.names == ["a", "b", "c"] and not loaded(pool)
        planned, history = pool.describe()["a"]["context"], []
        for name in "abcba":
            with pool.use(name) as model:
                assert model.complete("Hi", max_tokens=2).usage.completion_tokens
                assert model.capabilities["context"] == planned
            history.append("".join(loaded(pool)))
        assert history == ["a", "ab", "bc", "bc", "ab"]
    assert not loaded(pool)
    with pytest.raises(BackendError, match="closed"), pool.use("a"):
        pass


def test_async_callers_wait_for_memory_without_blocking_the_loop(paths):
    async def ask(pool, name):
        async with pool.use(name) as model:
            return (await model.chat().asend("Hi", max_tokens=2)).usage.completion_tokens

    async def ask_all(pool):
        return await asyncio.gather(*(ask(pool, name) for name in "abc" * 4))

    with ModelPool(paths, memory=room_for_two(paths), threads=1) as pool:
        assert all(asyncio.run(ask_all(pool)))


def test_nested_blocks_that_cannot_fit_are_refused(paths):
    with ModelPool(paths, memory=room_for_two(paths), threads=1) as pool, pool.use("a"), pool.use("b"):
        with pytest.raises(InvalidRequest, match="c does not fit in memory beside a and b"), pool.use("c"):
            pass
        assert loaded(pool) == ["a", "b"]


def test_an_unloaded_model_gives_its_memory_back(smollm):
    def resident():
        return psutil.Process().memory_info().rss

    budget = 420 * MIB
    with ModelPool({"a": smollm, "b": smollm}, memory=budget, threads=1) as pool:
        gc.collect()
        before, vocabularies = resident(), []
        for name in "ab":
            with pool.use(name) as model:
                assert model.chat().send("Yes?", schema=bool, include_schema_in_prompt=False).valid
                vocabularies.append(weakref.ref(runtime_of(model).vocabulary))
            del model
            assert loaded(pool) == [name] and resident() - before < budget
    assert resident() - before < 100 * MIB and not any(vocabulary() for vocabulary in vocabularies)


def test_a_model_that_can_never_fit_is_reported_at_once_and_without_its_folder(smollm):
    with pytest.raises(ModelError, match=r"cannot load owl: it needs \d+ MiB, and the memory budget has 100 MiB"):
        ModelPool({"owl": smollm}, memory=100 * MIB)


def test_a_budget_is_no_more_than_the_machine_has(paths):
    assert ModelPool(paths, memory=1 << 50, gpu_layers=0)._budget.limits.total() <= psutil.virtual_memory().total


@pytest.mark.parametrize("option", ["chat_template", "dialect"])
def test_a_missing_file_is_reported_before_the_first_use(option):
    with pytest.raises(TemplateError, match="typo"):
        ModelPool({"a": {"model": "a.gguf", option: "typo"}})


def test_each_model_can_have_options_of_its_own(paths, tmp_path):
    own = {"model": paths[0], "context": 300, "chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}
    with ModelPool({"own": own, "shared": paths[1], "ready": scripted(["Hi"])}, context=400, threads=1) as pool:
        assert [facts["context"] for facts in pool.describe().values()] == [300, 400, 32768]
        with pool.use("own") as first, pool.use("shared") as second:
            assert first.chat().count_tokens("Hi") < second.chat().count_tokens("Hi")


@pytest.mark.parametrize(
    ("models", "options", "cause"),
    [
        (["a.gguf", "b.gguf"], {"chat_template": "x"}, "chat_template is for one model"),
        (None, {"projector": "x"}, "projector is for one model"),
        (["x/a.gguf", "y/a.gguf"], {}, "two models would be called a"),
        ([], {}, "at least one model"),
        ({"a\nb": "a.gguf"}, {}, "one line"),
        ({"a": {"context": 512}}, {}, "as `model`"),
        ([5], {}, "give a dict"),
        (["a.gguf"], {"memory": 0}, "memory must be"),
        (["a.gguf"], {"threads": 0}, "threads must be"),
    ],
)
def test_mistakes_are_reported_before_anything_is_fetched(models, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        ModelPool(models, **options)


def test_an_unknown_name_lists_the_models_and_suggests_one():
    pool = ModelPool({"Org/Owl-7B:Q8_0": scripted([]), "lark": scripted([])})
    assert pool.use("owl-7b").name == "Org/Owl-7B:Q8_0"
    with pytest.raises(ModelError, match=r"'owl7b' among Org/Owl-7B:Q8_0, lark; did you mean Org/Owl-7B:Q8_0\?"):
        pool.use("owl7b")


def test_a_pool_of_the_store_follows_it(tmp_path, monkeypatch, no_other_stores):
    monkeypatch.setenv("RABBET_HOME", str(tmp_path / "home"))
    with rabbet.ModelPool(threads=1) as pool:
        assert pool.names == []
        resolve(folder := write_idefics(tmp_path / "sees"))
        with pool.use("sees") as model:
            assert model.capabilities["images"] and pool.names == ["sees"]
        remove(str(folder))
        pool.refresh()
        assert pool.names == []
