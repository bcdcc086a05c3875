"""Chats, commands and requests on a tiny model with two adapters, against models with those weights merged in."""

import json
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from support import checkpoints
from support.adapters import write_adapter, write_gguf_adapter, write_merged
from support.cold_logits import at_once
from support.mock_server import Whole, mock_server, says
from support.models import weights
from support.requesting import client_of, post_to
from support.serving import serving

import rabbet
from rabbet._cli.app import dispatch
from rabbet._cli.chat.conversation import Conversation
from rabbet._cli.chat.screen import Screen
from rabbet._core.gguf_header import read_header
from rabbet._runtimes.llama_cpp import adapters as llama_adapters

SMALL = {"context": 256, "threads": 1}
# Only letters, so that a reply is text and does not end early. Few, so that rounding changes none.
ASKED = {"regex": "[a-z]{6}", "temperature": 0}
QUESTION = "Hello world, the quick user"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("RABBET_HOME", str(folder / "home"))
        base = checkpoints.write_model(folder / "base")
        adapters = {name: write_adapter(folder / name, base, seed=seed) for seed, name in enumerate("ab")}
        sources = {None: base} | {name: write_merged(folder / f"{name}+", base, adapters[name]) for name in adapters}
        merged = {name: stack.enter_context(rabbet.load(source, **SMALL)) for name, source in sources.items()}
        texts = {name: model.chat().send(QUESTION, **ASKED).text for name, model in merged.items()}
        assert len(set(texts.values())) == 3
        yield SimpleNamespace(path=weights(base)[0], adapters=adapters, merged=merged, texts=texts)


@pytest.fixture
def model(tiny):
    with rabbet.load(tiny.path, adapters=tiny.adapters, **SMALL) as loaded:
        yield loaded


def test_concurrent_chats_each_get_their_own_adapter_and_cache(tiny, model):
    names, dictated = [None, "a", "b", "a", None, "b"], {"regex": "abcdefg" * 9, "logprobs": True}
    chats = [model.chat(adapter=name) for name in names]
    alone = {name: merged.chat() for name, merged in tiny.merged.items()}
    for turn, options in enumerate([{**ASKED, "logprobs": True}, dictated]):
        expected = {name: chat.send(QUESTION, **options) for name, chat in alone.items()}
        replies = at_once(model, [partial(chat.send, QUESTION, **options) for chat in chats])
        for name, reply in zip(names, replies, strict=True):
            assert reply.text == expected[name].text and (reply.usage.cached_tokens or not turn)
            ours, theirs = ([token.logprob for token in each.logprobs] for each in (reply, expected[name]))
            assert ours == pytest.approx(theirs, abs=0.03) and ours


def test_scores_and_completions_take_the_adapter(tiny, model):
    for name, merged in tiny.merged.items():
        scores = merged.chat().score(QUESTION, choices=["a", "b", "c"])
        assert model.chat(adapter=name).score(QUESTION, choices=list(scores)) == pytest.approx(scores, abs=0.01)
        assert model.complete("the", adapter=name, **ASKED).text == merged.complete("the", **ASKED).text


def test_an_unknown_adapter_is_refused_with_the_names(tiny, model):
    assert model.capabilities["adapters"] == ("a", "b")
    with pytest.raises(rabbet.InvalidRequest, match="no adapter 'c': the model has 'a', 'b'"):
        model.chat().send("Hi", adapter="c")
    with pytest.raises(rabbet.InvalidRequest, match="the model has none"):
        tiny.merged[None].complete("Hi", adapter="a")


@pytest.mark.parametrize(("saved_as", "is_reused"), [("a", True), ("b", False)])
def test_a_saved_cache_serves_only_the_same_adapter_whatever_its_name(tiny, model, tmp_path, saved_as, is_reused):
    chat = model.chat(adapter=saved_as)
    chat.send(QUESTION, **ASKED)
    chat.save(tmp_path / "chat")
    with rabbet.load(tiny.path, adapters={saved_as: tiny.adapters["a"]}, **SMALL) as other:
        loaded = other.load_chat(tmp_path / "chat")
        assert other.chat(messages=loaded.messages).send("?", max_tokens=1).usage.cached_tokens == 0
        assert bool(loaded.send("?", max_tokens=1).usage.cached_tokens) == is_reused


@pytest.mark.parametrize(("saved", "resumed"), [("b", "b"), ("gone", "a"), (None, "a")])
def test_the_chat_command_goes_on_with_a_saved_adapter_that_is_loaded(model, tmp_path, saved, resumed):
    model.chat(adapter=saved).save(tmp_path / "chat")
    conversation = Conversation(model, Screen(), {"adapter": "a"})
    conversation.load(tmp_path / "chat")
    assert conversation.chat.options["adapter"] == resumed


def test_large_adapters_that_differ_in_one_weight_are_told_apart(tiny, tmp_path):
    shapes = read_header(tiny.path).shapes
    (rows, columns), rank = shapes[large := "blk.0.ffn_up.weight"], 1 << 15
    tensors = {f"{large}.lora_a": np.zeros((rank, columns)), f"{large}.lora_b": np.zeros((rows, rank))}
    first = write_gguf_adapter(tmp_path / "a.gguf", tensors)
    tensors[f"{large}.lora_b"][-1, -3000] = 1  # between the samples that tell models apart
    with rabbet.load(tiny.path, adapters={"x": first}, **SMALL) as one:
        identity = one.backend.identity()
    with rabbet.load(tiny.path, adapters={"x": write_gguf_adapter(tmp_path / "b.gguf", tensors)}, **SMALL) as other:
        assert other.backend.identity() != identity


def test_an_adapter_that_changes_after_its_digest_is_taken_is_an_error(tiny, tmp_path, monkeypatch):
    rows, columns = read_header(tiny.path).shapes[name := "blk.0.ffn_up.weight"]
    tensors = {f"{name}.lora_a": np.zeros((4, columns)), f"{name}.lora_b": np.zeros((rows, 4))}
    path, other, load = *(write_gguf_adapter(tmp_path / f"{each}.gguf", tensors) for each in "ab"), llama_adapters._load
    monkeypatch.setattr(llama_adapters, "_load", lambda *arguments: other.replace(path) and load(*arguments))
    with pytest.raises(rabbet.ModelError, match=r"a\.gguf changed"):
        rabbet.load(tiny.path, adapters={"x": path}, **SMALL)


def test_the_server_takes_a_field_or_the_adapter_as_the_model(tiny, model):
    def answer(**fields):
        return post_to(model, messages=[{"role": "user", "content": QUESTION}], **ASKED, **fields)

    for fields, name in [({"adapter": "a"}, "a"), ({"model": "b"}, "b"), ({"model": "any"}, None)]:
        assert answer(**fields).json()["choices"][0]["message"]["content"] == tiny.texts[name]
    assert answer(model="b").json()["model"] == "b"
    for fields in (
        {"adapter": "c"},
        {"adapter": str(tiny.adapters["a"])},
        {"adapter": 1},
        {"adapter": "a", "model": "b"},
    ):
        assert ((response := answer(**fields)).status_code, response.json()["error"]["param"]) == (400, "adapter")
    cards = client_of(model).get("/v1/models").json()["data"]
    assert [(card["id"], card.get("parent")) for card in cards] == [("fake", None), ("a", "fake"), ("b", "fake")]


@pytest.mark.parametrize(
    ("first", "then", "used"),
    [
        ({"adapter": "a"}, {}, "a"),
        ({"model": "a"}, {}, "a"),
        ({"model": "any", "adapter": "a"}, {"model": "any"}, "a"),
        ({"adapter": "a"}, {"adapter": "b"}, "b"),
        ({"adapter": "a"}, {"model": "b"}, "b"),
        ({"adapter": "a"}, {"adapter": ""}, None),
        ({"model": "a"}, {"model": "fake"}, None),
    ],
)
def test_a_response_keeps_the_adapter_of_the_previous_one(model, first, then, used):
    client = client_of(model)

    def answer(**fields):
        return client.post("/v1/responses", json={"input": QUESTION, **ASKED, **fields}).json()

    previous = answer(**first)["id"]
    followed, named = (answer(previous_response_id=previous, **each) for each in (then, {"adapter": used or ""}))
    assert followed.get("adapter") == used
    assert followed["output"][0]["content"] == named["output"][0]["content"]


def test_a_misspelt_adapter_is_not_answered_by_the_base(tiny):
    with rabbet.load(tiny.path, adapters={"sql-v2": tiny.adapters["a"]}, **SMALL) as model:
        for name in ("sql-v3", "SQL-v2"):
            refused = client_of(model).post("/v1/completions", json={"model": name, "prompt": "Hi", "max_tokens": 1})
            assert refused.status_code == 404 and "did you mean sql-v2?" in refused.text
        with serving(model) as url:
            with pytest.raises(rabbet.ModelError, match="sql-v2: it has no model 'sql-v3'"):
                rabbet.load(f"{url}/v1", name="sql-v3")
            with rabbet.load(f"{url}/v1", name="gpt-4o") as base:
                assert base.chat().send(QUESTION, **ASKED).text == tiny.texts[None]


def test_a_remote_model_passes_it_on_to_rabbet(tiny, model):
    with serving(model) as url, rabbet.load(f"{url}/v1") as remote, rabbet.load(f"{url}/v1", name="b") as named:
        assert remote.capabilities["adapters"] == ("a", "b")
        assert remote.chat(adapter="a").send(QUESTION, **ASKED).text == tiny.texts["a"]
        assert remote.chat().send(QUESTION, **ASKED).text == tiny.texts[None]
        assert named.chat().send(QUESTION, **ASKED).text == tiny.texts["b"]
        with pytest.raises(rabbet.InvalidRequest, match="adapters is for a model on this machine"):
            rabbet.load(f"{url}/v1", adapters=tiny.adapters)


def test_vllm_takes_it_as_the_model_and_others_are_refused():
    cards = [{"id": "m", "owned_by": "vllm", "parent": None}, {"id": "sql", "owned_by": "vllm", "parent": "m"}]
    with mock_server(says("a"), pages={"/v1/models": Whole({"data": cards})}) as mock, rabbet.load(mock.url) as vllm:
        vllm.chat().send("Hi", adapter="sql")
        with pytest.raises(rabbet.InvalidRequest, match="no adapter 'm'"):
            vllm.chat().send("Hi", adapter="m")
        assert [(body["model"], "adapter" in body) for body in mock.bodies] == [("sql", False)]
    with mock_server(owner="llamacpp") as mock, rabbet.load(mock.url) as other:
        with pytest.raises(rabbet.Unsupported, match="llama-server cannot honour adapter"):
            other.chat().send("Hi", adapter="sql")
        assert not mock.bodies


def command(tiny, name, *arguments):
    return dispatch([name, str(tiny.path), *map(str, arguments), "--threads=1", f"--regex={ASKED['regex']}"])


def test_the_flag_loads_an_adapter_and_uses_it(tiny, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    for flag in (tiny.adapters["a"], f"mine={tiny.adapters['a']}"):
        assert not command(tiny, "run", QUESTION, "--adapter", flag)
        assert capsys.readouterr().out.strip() == tiny.texts["a"]
    assert command(tiny, "run", QUESTION, *(f"--adapter={path}" for path in tiny.adapters.values())) == 1
    assert "give --adapter once" in capsys.readouterr().err
    with mock_server() as mock:
        assert dispatch(["run", mock.url, "Hi", f"--adapter={tiny.adapters['a']}"]) == 1
    assert "not a path" in capsys.readouterr().err


def test_a_batch_job_goes_on_only_with_the_same_adapter(tiny, tmp_path, capsys):
    files = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    files[0].write_text(json.dumps({"prompt": QUESTION}) + "\n")
    same, retrained = (f"--adapter=mine={path}" for path in tiny.adapters.values())
    assert not command(tiny, "batch", *files, same)
    assert tiny.texts["a"] in (written := files[1].read_text())
    assert [command(tiny, "batch", *files, *flags) for flags in ([retrained], [])] == [1, 1]
    assert not command(tiny, "batch", *files, same) and files[1].read_text() == written


def test_a_batch_in_openai_s_format_uses_the_adapter_unless_a_body_chooses(tiny, tmp_path):
    files, asked = (tmp_path / "in.jsonl", tmp_path / "out.jsonl"), [{"role": "user", "content": QUESTION}]
    bodies = [{"model": "gpt-4o"}, {"model": "a"}, {"adapter": None}, {"adapter": ""}, {"adapter": "b"}]
    rows = ({"custom_id": f"r{at}", "body": {"messages": asked, **ASKED, **body}} for at, body in enumerate(bodies))
    files[0].write_text("\n".join(map(json.dumps, rows)))
    arguments = ["batch", str(tiny.path), *map(str, files), "--threads=1"]
    assert dispatch([*arguments, f"--adapter={tiny.adapters['a']}"]) == 3
    *answered, refused = (json.loads(line)["response"]["body"] for line in files[1].read_text().splitlines())
    assert [body["choices"][0]["message"]["content"] for body in answered] == [tiny.texts[x] for x in (*"aaa", None)]
    assert refused["error"]["param"] == "adapter"
    assert dispatch(arguments) == 1


def test_eval_compares_an_adapter_with_its_base(tiny, tmp_path, capsys):
    schema = {"properties": {"word": {"type": "string", "pattern": "^[a-z]{6}$"}}, "required": ["word"]}
    checkpoints.write_json(tmp_path / "schema.json", schema := {"type": "object", **schema})
    answer = tiny.merged["a"].chat().send(QUESTION, schema=schema, include_schema_in_prompt=False).value
    checkpoints.write_json(tmp_path / "rows.jsonl", {"prompt": QUESTION, "expected": answer})
    flags = [f"--schema={tmp_path}/schema.json", f"--against={tiny.path}", f"--adapter={tiny.adapters['a']}"]
    arguments = [str(tiny.path), f"{tmp_path}/rows.jsonl", *flags, "--no-schema-in-prompt", "--threads=1", "--json"]
    assert not dispatch(["eval", *arguments])
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [(run["model"], run["right"]) for run in runs] == [(f"{tiny.path} + a", 1), (str(tiny.path), 0)]
