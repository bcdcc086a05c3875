"""The cache on real llama.cpp contexts: what is reused, and that reusing it changes no logit."""

import math
import random
import string
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.tiny_models import KINDS, TOKENS, write_model

import rabbet

ROUNDING = 1e-3
# Replies are letters, so that their text holds all that was written.
LETTERS_ONLY = {token: -100 for token in range(TOKENS) if chr(token) not in string.ascii_lowercase}
OPTIONS = {"max_tokens": 6, "temperature": 0, "logprobs": 20, "logit_bias": LETTERS_ONLY}
END_OF_TURN = 1  # the token that closes a message
REPLY_HEADER = 1 + len("assistant\n")
SYSTEM_MESSAGE = 1 + len("system\n") + 300 + END_OF_TURN


def words(seed, length):
    return "".join(random.Random(seed).choices(string.ascii_lowercase + " ", k=length))


def history(turns, seed=0):
    """A system message of 300 bytes, and turns of 300."""
    messages = [{"role": "system", "content": words("system", 300)}]
    for index, role in enumerate(["user", "assistant"] * turns):
        messages.append({"role": role, "content": f"{seed}{words(f'{seed} {index}', 149)}"})
    return messages


def framed(text):
    """The tokens from the end of the turn before a user's message to the start of the reply."""
    return len("\n") + 1 + len("user\n") + len(text) + END_OF_TURN + len("\n") + REPLY_HEADER


def read(reply):
    return reply.usage.prompt_tokens - reply.usage.cached_tokens


def distance(one, other):
    """The largest gap between two replies' logprobs, over the tokens that both list."""
    gaps = []
    for steps in zip(one.logprobs, other.logprobs, strict=True):
        ours, theirs = ({entry.bytes or entry.token: entry.logprob for entry in (step, *step.top)} for step in steps)
        gaps.append(max((abs(ours[token] - theirs[token]) for token in ours.keys() & theirs), default=math.inf))
    return max(gaps)


@pytest.fixture(scope="module", params=KINDS)
def load(request, tmp_path_factory):
    path = write_model(request.param, tmp_path_factory.mktemp("tiny"))
    return lambda **options: rabbet.load(path, **{"threads": 1, "context": 4096, "cache_type": "f32", **options})


@pytest.fixture
def warm(load):
    with load() as loaded:
        yield loaded


@pytest.fixture(scope="module")
def cold(load):
    """Answers messages on a model that has read nothing. The same messages are answered once."""
    replies = {}

    def answer(messages, **options):
        if (key := repr((messages, options))) not in replies:
            with load() as fresh:
                replies[key] = fresh.chat(messages=messages).send(**OPTIONS | options)
        assert replies[key].usage.cached_tokens == 0
        return replies[key]

    return answer


@pytest.fixture
def assert_as_if_cold(cold):
    def check(chat, reply, **options):
        expected = cold(chat.messages[:-1], **options)
        assert (reply.text, reply.usage.prompt_tokens) == (expected.text, expected.usage.prompt_tokens)
        assert distance(reply, expected) < ROUNDING

    return check


def test_logits_depend_on_near_and_far_tokens(cold):
    """Or comparing them would prove nothing."""
    messages = [*history(9), {"role": "user", "content": words("question", 100)}]
    far = [{"role": "system", "content": words("another", 300)}, *messages[1:]]
    near = [*messages[:-1], {"role": "user", "content": words("another", 100)}]
    original, *changed = (cold(variant, max_tokens=1) for variant in (messages, far, near))
    assert min(distance(original, reply) for reply in changed) > 10 * ROUNDING


def test_a_long_chat_goes_on_from_a_turn_boundary(warm, assert_as_if_cold):
    chat = warm.chat(messages=history(9))
    assert chat.send("First?", **OPTIONS).usage.prompt_tokens > 3000

    appended = chat.send(question := words("question", 200), **OPTIONS)
    assert read(appended) <= 1 + END_OF_TURN + framed(question)  # a reply's last token is written, but never read
    assert_as_if_cold(chat, appended)

    regenerated = chat.regenerate(**OPTIONS)
    assert read(regenerated) == 1
    assert regenerated.text == appended.text and distance(regenerated, appended) < ROUNDING

    chat.undo()
    edited = chat.send(question := question[:100] + "?", **OPTIONS)
    assert read(edited) <= framed(question)
    assert_as_if_cold(chat, edited)


def test_a_chat_that_was_set_aside_can_be_regenerated_and_edited(warm, assert_as_if_cold):
    chat = warm.chat(messages=history(2))
    chat.send(words("question", 200), **OPTIONS)

    warm.chat().send("Something else", **OPTIONS)
    regenerated = chat.regenerate(**OPTIONS)
    assert read(regenerated) == 1
    assert_as_if_cold(chat, regenerated)

    warm.chat().send("And another thing", **OPTIONS)
    chat.undo()
    edited = chat.send("Shorter?", **OPTIONS)
    assert read(edited) <= framed("Shorter?")
    assert_as_if_cold(chat, edited)


def test_an_edit_between_checkpoints_is_still_right(warm, assert_as_if_cold):
    warm.chat(messages=history(4)).send("First?", **OPTIONS)
    chat = warm.chat(messages=history(2))
    reply = chat.send("Second?", **OPTIONS)
    assert reply.usage.cached_tokens >= SYSTEM_MESSAGE
    assert_as_if_cold(chat, reply)


def test_eight_chats_stay_warm_and_share_their_system_message(warm, assert_as_if_cold):
    chats = [warm.chat(messages=history(1, seed)) for seed in range(8)]
    openings = [chat.send("First?", **OPTIONS) for chat in chats]
    assert all(reply.usage.cached_tokens >= SYSTEM_MESSAGE for reply in openings[1:])
    for question in ("Second?", "Third?"):
        replies = [chat.send(question, **OPTIONS) for chat in chats]
        assert max(map(read, replies)) <= 1 + END_OF_TURN + framed(question)
    for chat, reply in zip(chats, replies, strict=True):
        assert_as_if_cold(chat, reply)


def test_chats_that_run_at_once_do_not_mix(warm, assert_as_if_cold):
    start = threading.Barrier(8)

    def talk(chat):
        start.wait()
        return [chat.send(question, **OPTIONS | {"max_tokens": 24}) for question in ("First?", "Second?")][-1]

    chats = [warm.chat(messages=history(1, seed // 2)) for seed in range(8)]  # in pairs that are alike
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(talk, chats))
    for chat, reply in zip(chats, replies, strict=True):
        # A twin that is late looks like a regeneration, and may take the first reply's place in the cache.
        assert read(reply) <= 1 + 24 + END_OF_TURN + framed("Second?")
        assert_as_if_cold(chat, reply, max_tokens=24)


def test_a_saved_chat_goes_on_in_a_fresh_model(load, warm, assert_as_if_cold, tmp_path):
    chat = warm.chat(messages=history(4))
    last = chat.send("First?", **OPTIONS)
    chat.save(tmp_path / "chat")

    with load() as fresh:
        restored = fresh.load_chat(tmp_path / "chat")
        reply = restored.send("Second?", **OPTIONS)
    assert read(reply) <= 1 + END_OF_TURN + framed("Second?")
    assert_as_if_cold(restored, reply)

    with load() as fresh:
        regenerated = fresh.load_chat(tmp_path / "chat").regenerate(**OPTIONS)
    assert read(regenerated) <= framed("First?")
    assert regenerated.text == last.text and distance(regenerated, last) < ROUNDING


def test_going_back_two_turns_does_not_reread_the_chat(warm, assert_as_if_cold):
    chat = warm.chat(messages=history(3))
    for turn in range(4):
        chat.send(words(turn, 40), **OPTIONS)
    chat.undo(), chat.undo()
    reply = chat.send("Again?", **OPTIONS)
    assert read(reply) < 200
    assert_as_if_cold(chat, reply)


def test_a_chat_saved_after_undo_keeps_its_cache(warm, load, assert_as_if_cold, tmp_path):
    chat = warm.chat(messages=history(3))
    chat.send("One", **OPTIONS), chat.send("Two", **OPTIONS), chat.undo()
    chat.save(tmp_path / "chat")
    with load() as model:
        chat = model.load_chat(tmp_path / "chat")
        reply = chat.send("Three", **OPTIONS)
    assert read(reply) < 60
    assert_as_if_cold(chat, reply)


def test_turns_are_found_in_a_template_without_end_tokens(load):
    with load(chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}assistant: ") as model:
        chat, other = (model.chat(system=words(1, 600)) for _ in range(2))
        chat.send(words(2, 300), **OPTIONS), chat.send("Red?", **OPTIONS), chat.undo()
        assert read(chat.send("Blue?", **OPTIONS)) < 40 and read(other.send("Hello", **OPTIONS)) < 40
