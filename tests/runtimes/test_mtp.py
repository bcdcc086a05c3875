"""A model's own multi-token prediction head, on the real llama.cpp."""

import string
from contextlib import closing
from functools import partial

import pytest
from support.cold_logits import PICTURE, PICTURE_TOKENS, Witness, at_once, guarded_reply
from support.fakes import generate, runtime_of
from support.tiny_heads import WITH_HEADS, write_with_head
from support.tiny_models import write_model

import rabbet
from rabbet._engine.runtime import Costs
from rabbet._engine.speculative.drafting import DraftProposer
from rabbet._engine.speculative.proposer import Proposer
from rabbet._runtimes.llama_cpp import mtp

SYSTEM = "Jackdaws love my big sphinx of quartz. " * 8  # longer than an offloaded block
LETTERS = {"regex": "[a-z]{30}", "temperature": 0}
SMALL = {"threads": 1, "context": 512, "cache_type": "f32"}


class NoDrafts(Proposer):
    def propose(self, sequence, lookahead):
        return []


@pytest.fixture
def with_head(tmp_path, monkeypatch):
    """Makes models in which only the head drafts. All of their logits must be those of a cold run."""
    made = []

    def models(kind, head, cost=0.01):
        def proposers(runtime):
            return [DraftProposer(mtp.HeadDrafter(runtime.head, Costs.linear(0.05).scaled(cost)), runtime, NoDrafts())]

        loaded = rabbet.load(write_with_head(kind, tmp_path, head), draft="mtp", **SMALL)
        made.append((loaded, witness := Witness(runtime_of(loaded), monkeypatch, proposers)))
        return witness.model

    yield models
    for loaded, witness in made:
        with loaded, closing(witness):
            assert max(witness.gaps()) < 5e-3


def verified(*models):
    """How many runs of drafts were fed."""
    return sum(len(feed.outputs[1:]) for model in models for feeds in runtime_of(model).passes for feed in feeds)


def accepted(replies):
    return sum(reply.usage.drafted_tokens for reply in replies)


@pytest.mark.parametrize("kind", WITH_HEADS)
def test_a_random_head_changes_no_reply(kind, with_head, tmp_path):
    def replies(model):
        chat = model.chat(system=SYSTEM)
        options = [LETTERS, {"regex": "[a-z]{5} and [a-z]{5}", "seed": 1}, {"max_tokens": 20, "seed": 2}]
        return [chat.send("Go", **each) for each in options]

    drafted = replies(model := with_head(kind, "random")())
    with rabbet.load(tmp_path / f"{kind}-random.gguf", **SMALL) as plain:
        assert [reply.text for reply in replies(plain)] == [reply.text for reply in drafted]
    assert verified(model) > accepted(drafted)


@pytest.mark.parametrize("kind", WITH_HEADS)
def test_the_head_s_cache_goes_wherever_the_model_s_does(kind, with_head, tmp_path):
    """Chats share a prefix, are offloaded, cut back and saved, and not one draft is wrong."""
    make = with_head(kind, "mirrors")
    model, other = make(context=500, cells=500), make()
    chats = [model.chat(system=SYSTEM) for _ in range(3)]
    replies = at_once(model, [partial(chat.send, "?" * (9 * at + 1), **LETTERS) for at, chat in enumerate(chats)])
    replies += [chats[0].send("More", **LETTERS), chats[0].regenerate(regex="[a-z]{9}, [a-z]{9}", temperature=0)]
    chats[1].save(tmp_path / "chat")
    replies.append(other.load_chat(tmp_path / "chat").send("More", **LETTERS))
    assert all(reply.usage.cached_tokens > len(SYSTEM) and reply.usage.drafted_tokens for reply in replies[3:])
    assert verified(model, other) == accepted(replies) > 60


@pytest.mark.parametrize("kind", WITH_HEADS)
def test_the_head_reads_the_hidden_state_of_the_token_before(kind, with_head):
    """Also among other replies, after forced tokens, and after a draft that the bias has made wrong."""
    model = with_head(kind, "counts")()
    patterns = ["a[a-z]{25}", "hij[a-z]{20}", "(mnopq)[a-z]{4}vwx[a-z]{9}"]
    replies = at_once(model, [partial(model.chat().send, each, regex=each, temperature=0) for each in patterns])
    replies += [model.chat().send("Alone", regex=each, temperature=0) for each in patterns]
    assert all(reply.text in 2 * string.ascii_lowercase for reply in replies)
    assert verified(model) == accepted(replies) > 35
    bias = {ord("h"): -100, ord("k"): 1}
    reply = model.chat().send("Go", regex="a[a-z]{16}", temperature=0, logit_bias=bias)
    assert reply.text == "abcdefgklmnopqrst" and reply.usage.drafted_tokens >= 11


@pytest.mark.parametrize("kind", ["qwen3.5", "deepseek2"])
def test_a_guard_takes_tokens_back_while_the_head_drafts(kind, with_head, caplog):
    guarded_reply(model := with_head(kind, "mirrors")())
    assert verified(model) > 5 and "drafting failed" not in caplog.text


def test_the_head_goes_on_after_an_image(with_head):
    engine = with_head("qwen3.5", "counts")().backend._engine
    reply = generate(engine, [*b"see", *PICTURE_TOKENS, *b"a"], max_tokens=12, images={PICTURE_TOKENS[0]: PICTURE})
    assert bytes(reply.tokens) == b"bcdefghijklm" and reply.usage.drafted_tokens > 6


def test_a_head_that_costs_as_much_as_the_model_does_not_draft(with_head):
    model = with_head("qwen3.5", "counts", cost=1)()
    assert model.chat().send("Go", regex="a[a-z]{25}", temperature=0).text == string.ascii_lowercase
    assert not verified(model)


@pytest.fixture
def cheap_heads(monkeypatch):
    """As in a model of many layers. Beside two, a head costs too much to draft."""
    monkeypatch.setattr("rabbet._runtimes.llama_cpp.runtime.relative_cost", lambda *_: 0.01)


def test_the_option_loads_the_head_and_plans_for_it(tmp_path, cheap_heads):
    path = write_with_head("qwen3.5", tmp_path, "counts")
    with rabbet.load(path, **SMALL) as plain, rabbet.load(path, draft="mtp", **SMALL) as drafting:
        without, with_it = (runtime_of(model).plan.footprint for model in (plain, drafting))
        assert (without.weights[2], without.cache[2]) == (0, 0) and with_it.weights[2] and with_it.cache[2]
        assert 0.4 < mtp.relative_cost(runtime_of(drafting).weights, with_it) < 0.7
        (chat := plain.chat(system=SYSTEM)).send("Go", **LETTERS)
        chat.save(tmp_path / "chat")
        assert drafting.load_chat(tmp_path / "chat").send("Go", **LETTERS).usage.cached_tokens == 0
        assert drafting.chat().send("Go", regex="a[a-z]{25}", temperature=0).usage.drafted_tokens > 5


def test_a_model_in_a_pool_drafts_with_its_head(tmp_path, cheap_heads):
    source = {"model": write_with_head("qwen3.5", tmp_path, "counts"), "draft": "mtp"}
    with rabbet.ModelPool({"tiny": source}, **SMALL) as pool, pool.use("tiny") as model:
        assert model.chat().send("Go", regex="a[a-z]{25}", temperature=0).usage.drafted_tokens > 5


def test_a_model_whose_head_cannot_draft_is_refused(tmp_path, monkeypatch):
    with pytest.raises(rabbet.InvalidRequest, match="has no MTP head"):
        rabbet.load(write_model("qwen3.5", tmp_path), draft="mtp")
    monkeypatch.setattr(mtp, "ARCHITECTURES", ("qwen35",))
    with pytest.raises(rabbet.InvalidRequest, match="of qwen35"):
        rabbet.load(write_with_head("deepseek2", tmp_path), draft="mtp")
