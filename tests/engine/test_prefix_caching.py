"""Prefix caching: nothing is prefilled twice. These count tokens, never time."""

import json
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import pytest
from support.fakes import VOCABULARY, HashingRuntime, engine_on, evaluated, generate, recording_prompts
from support.llama_source import template

import rabbet
from rabbet._engine.images import placeholder_tokens
from rabbet._engine.kv.cache import bytes_of
from rabbet.testing import scripted
from rabbet.testing._logits import scripted_logits
from rabbet.testing._models import CHATML

FRAMING = len("#\n#user\n#\n#assistant\n")


def resend(model, history, text, **options):
    """As a client does that keeps the history itself."""
    history.append({"role": "user", "content": text})
    reply = model.chat(messages=json.loads(json.dumps(history))).send(**options)
    history.append({"role": "assistant", "content": reply.text})
    return reply


def test_each_of_thirty_turns_on_a_real_model_prefills_only_what_is_new(model):
    chat, words = model.chat(), model.backend._vocabulary
    chat.send("Hello", max_tokens=8)
    framing = len(words.tokenize(words.parse("<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n")))
    for turn in range(29):
        text = f"Name animal number {turn}."
        reply = chat.send(text, max_tokens=8, seed=turn)
        assert evaluated(reply) <= len(words.encode(text.encode())) + framing + 1  # a cut reply's last token


def test_a_client_that_resends_its_history_pays_the_same():
    model, history = scripted(["a long reply"] * 30), []
    costs = [evaluated(resend(model, history, f"{turn:03}")) for turn in range(30)]
    assert max(costs[1:]) <= 3 + FRAMING


def test_under_a_schema_a_chat_prefills_nothing_again_and_a_resent_history_only_its_last_exchange():
    reply, history = '"a long reply"', []
    model, shown = scripted([reply] * 40), len(rabbet.Schema(str).compiled.instruction)
    chat = model.chat(system="Kept.")
    kept = [evaluated(chat.send(f"{turn:03}", schema=str)) for turn in range(20)]
    resent = [evaluated(resend(model, history, f"{turn:03}", schema=str)) for turn in range(20)]
    assert max(kept[1:]) <= shown + 3 + FRAMING + 1  # a record's last token is not computed
    assert max(resent[1:]) <= shown + 3 + FRAMING + (3 + len(reply) + FRAMING)


@pytest.mark.parametrize("thinking", [True, False])
def test_a_template_that_drops_old_thinking_costs_only_that_reply(thinking):
    model = scripted(
        ["<think>\nEasy.\n</think>\n\nNine." if thinking else "Nine.", ""], chat_template=template("Qwen-Qwen3-0.6B")
    )
    chat = model.chat(system="x" * 500)
    chat.send("4 + 5?", thinking=thinking)
    assert evaluated(chat.send("Why?", thinking=thinking)) <= len("Nine.Why?<think>\n\n</think>\n\n") + FRAMING


def test_a_reply_tokenised_in_an_unusual_way_is_reused():
    rain, ra, in_ = range(len(VOCABULARY.pieces), len(VOCABULARY.pieces) + 3)
    vocabulary = replace(VOCABULARY, pieces=[*VOCABULARY.pieces, b"rain", b"ra", b"in"])
    engine = engine_on(scripted_logits(["", ""]), vocabulary=vocabulary)
    generate(engine, [1, ra, in_, *b"x" * 300])
    usage = generate(engine, [1, rain, *b"x" * 300, *b"new"]).usage
    assert (usage.cached_tokens, usage.prompt_tokens) == (302, 305)


def test_an_edited_or_regenerated_turn_resumes_where_it_differs():
    chat = scripted(list("ABCD")).chat()
    chat.send("x" * 300), chat.send("the colour red")
    assert evaluated(chat.regenerate()) == 1
    chat.undo()
    assert evaluated(chat.send("the colour blue")) == len("blue#\n#assistant\n")


def test_chats_taking_turns_stay_warm_and_store_their_common_prefix_once():
    model = scripted(["ok"] * 24)
    chats = [model.chat(system="s" * 2000) for _ in range(8)]
    costs = [[evaluated(chat.send(f"{index}" * 100)) for index, chat in enumerate(chats)] for _ in range(3)]
    assert max(costs[0][1:]) < 100 + FRAMING and set(costs[1] + costs[2]) == {100 + FRAMING}
    bytes_per_token = 8
    assert bytes_of(model.backend._engine.cache.idle) < (2000 + 8 * 3 * 130) * bytes_per_token


def test_the_least_recently_used_goes_first():
    engine = engine_on(runtime=HashingRuntime, offload_budget=3 * 110 * 8)

    def is_warm(letter):
        return generate(engine, letter * 100, max_tokens=1).usage.cached_tokens > 0

    assert [is_warm(bytes([letter])) for letter in b"pqrpstpq"] == [False] * 3 + [True, False, False, True, False]


def test_the_date_is_true_on_the_first_turn_and_then_held(monkeypatch):
    clock = SimpleNamespace(now=lambda: datetime(2031, 5, 1, 23, 59))
    monkeypatch.setattr("rabbet._chat.chat.datetime", clock)
    model = scripted(["ok"] * 7, chat_template="{{ strftime_now('%d') }}" + CHATML)
    prompts, chat, history = recording_prompts(model), model.chat(), []
    chat.send("kept"), resend(model, history, "resent")
    clock.now = lambda: datetime(2031, 5, 2)
    chat.send("kept"), resend(model, history, "resent"), resend(model, [], "resent")
    model.chat(now=datetime(2031, 5, 9)).send("set")
    chat.reset(), chat.send("anew")
    assert [prompt[:2] for prompt in prompts] == ["01", "01", "01", "02", "02", "09", "02"]


def test_a_template_that_shows_the_time_leaves_a_resent_history_warm(monkeypatch):
    moments = iter([datetime(2031, 5, 1, 9, 10, 11), datetime(2031, 5, 1, 9, 40, 41)])
    monkeypatch.setattr("rabbet._chat.chat.datetime", SimpleNamespace(now=lambda: next(moments)))
    model, history = scripted(["ok"] * 2, chat_template="{{ datetime }}" + CHATML), []
    resend(model, history, "x" * 300)
    assert evaluated(resend(model, history, "2")) == 1 + FRAMING


@pytest.mark.parametrize(
    ("written", "sorts"),
    [
        ({"to": "Oslo", "stops": [{"town": "Bern", "days": 2}], "from": "Riga"}, True),
        ({"to": "Oslo", "from": "Riga", "stops": [{"town": "Bern", "days": 2}]}, False),
    ],
    ids=["as declared, and sorted by the client", "in the model's own order"],
)
def test_a_call_that_is_sent_back_is_not_prefilled_again(written, sorts):
    stop = {"type": "object", "properties": {"town": {}, "days": {}}}
    properties = {"to": {}, "stops": {"type": "array", "items": stop}, "from": {}}
    tools = [{"type": "function", "function": {"name": "trip", "parameters": {"properties": properties}}}]
    model = scripted([f"<tool_call>\n{json.dumps({'name': 'trip', 'arguments': written})}\n</tool_call>", "Booked."])
    (chat := model.chat(tools=tools)).send("Go")
    history = chat.to_openai()
    (call,) = history[-1]["tool_calls"]
    call["function"]["arguments"] = json.dumps(written, sort_keys=sorts)
    reply = model.chat(messages=history, tools=tools).send(tool_results={call["id"]: "ok"})
    assert evaluated(reply) <= len("<tool_response>\nok\n</tool_response>") + FRAMING


@pytest.mark.parametrize("positions", [300, 20], ids=["one position a cell", "positions in two dimensions"])
def test_an_image_is_prefilled_once_and_never_for_another(positions):
    encoded = []
    red, blue = (
        SimpleNamespace(digest=name, cells=300, positions=positions, encode=lambda name=name: encoded.append(name))
        for name in (b"red", b"blue")
    )
    engine = engine_on(runtime=HashingRuntime)

    def ask(image, question):
        cells = placeholder_tokens(image)
        return generate(engine, [*b"Look:", *cells, *question], images={cells[0]: image}, max_tokens=9)

    first, other, again = ask(red, b"Colour?"), ask(blue, b"Colour?"), ask(red, b"Colour?")
    assert encoded == [b"red", b"blue"]
    assert first.tokens == again.tokens != other.tokens
    assert (other.usage.cached_tokens, again.usage.cached_tokens) == (5, 311)


def test_a_client_that_trims_a_reply_pays_for_that_one_at_most():
    model, history = scripted(["x" * 300 + "\n", " " + "y" * 50, "z", ""]), []
    costs = []
    for text in "1234":
        costs.append(evaluated(resend(model, history, text)))
        history[-1]["content"] = history[-1]["content"].strip()
    assert costs[1:] == [1 + FRAMING, 50 + 1 + FRAMING, 1 + FRAMING]
