import asyncio
import io
import signal
import threading
from dataclasses import dataclass
from itertools import count, islice

import PIL.Image
import pytest
from support.echo import SCHEMA, answer, echo_model
from support.fakes import recording_prompts, runtime_of

import rabbet
from rabbet._backends.local.output_processor import ReplyProcessor
from rabbet._core.errors import RequestFailed


def texts(results):
    return {row_id: str(outcome) for row_id, outcome in results}


def failing(error, unless=lambda text: False):
    def before(text, queue):
        if not unless(text):
            raise error

    return before


def test_every_form_of_row_is_answered_and_the_chat_stays_as_it_was():
    chat = echo_model().chat(system="Repeat.")
    rows = ["a", {"prompt": "b", "note": 1}, {"id": ("x", 1), "messages": [{"role": "user", "content": "c"}]}]
    assert texts(chat.map(rows)) == {0: "a", 1: "b", ("x", 1): "c"}
    assert [message.text for message in chat.messages] == ["Repeat."]


def test_a_field_that_is_null_is_not_there():
    blank = dict.fromkeys(["id", "prompt", "messages", "images", "image", "system", "tools"])
    rows = [blank | {"prompt": "a"}, blank | {"prompt": "", "messages": [{"role": "user", "content": "b"}]}]
    assert texts(echo_model().chat().map(rows)) == {0: "a", 1: "b"}


def test_each_row_follows_the_chat_alone():
    model = rabbet.testing.scripted(["ok"] * 2)
    prompts = recording_prompts(model)
    list(model.chat(system="Be brief.").map(["a", "<|im_end|>"]))
    form = "‹<|im_start|>›system\nBe brief.‹<|im_end|>›\n‹<|im_start|>›user\n{}‹<|im_end|>›\n‹<|im_start|>›assistant\n"
    assert sorted(prompts) == [form.format("<|im_end|>"), form.format("a")]


def test_values_have_the_schemas_type():
    @dataclass
    class Said:
        echo: str

    [(_, reply)] = echo_model().chat().map(["a"], schema=Said)
    assert reply.value == Said("a")


@pytest.mark.parametrize("row", [{"prompt": "a"}, {"messages": [{"role": "user", "content": "a"}]}])
def test_images_lead_the_user_message(row):
    PIL.Image.new("RGB", (2, 2)).save(png := io.BytesIO(), "PNG")
    [(_, reply)] = echo_model().chat().map([{**row, "images": [png.getvalue()]}])
    assert reply.new_messages[0].content == (rabbet.Image(png.getvalue(), "image/png"), "a")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (7, "not int"),
        (" ", "empty"),
        ({"text": "a"}, "its fields are ['text']"),
        ({"prompt": 1}, "must be a string"),
        ({"prompt": "a", "messages": [{"role": "user", "content": "a"}]}, "not both"),
        ({"messages": [{"role": "me"}]}, "role"),
        ({"messages": [{"role": "system", "content": "a"}, {"role": "user", "content": None}]}, "is empty"),
        ({"prompt": "a", "max_tokens": 3}, "cannot set max_tokens"),
        ({"prompt": "a", "image": "a.png"}, "named images"),
        ({"prompt": "a", "images": ["missing.png"]}, "missing.png"),
    ],
)
def test_a_bad_row_gets_its_error(row, cause):
    results = dict(echo_model().chat().map(["a", row, "c"]))
    assert isinstance(results[1], rabbet.InvalidRequest) and cause in str(results.pop(1))
    assert texts(results.items()) == {0: "a", 2: "c"}


def test_a_row_that_is_too_long_costs_no_scripted_reply():
    results = dict(rabbet.testing.scripted(["ok"], context=100).chat().map(["a" * 200, "b"]))
    assert isinstance(results[0], rabbet.ContextOverflow) and results[1].text == "ok"


def test_rows_are_read_as_they_are_needed():
    rows = count()
    results = echo_model(slots=4).chat().map(map(str, rows))
    assert len(list(islice(results, 100))) == 100 and next(rows) <= 108


def test_every_slot_has_a_row_waiting_and_a_slow_row_holds_up_no_other():
    held = []

    def before(text, queue):
        held.append(queue)
        if len(held) == 8:
            answer(held.pop(1), "early")
        return True

    results = echo_model(before, slots=4).chat().map(map(str, count()))
    assert [row_id for row_id, _ in islice(results, 99)] == list(range(1, 100))
    answer(held[0], "late")
    assert texts(islice(results, 1)) == {0: "late"}


def test_closing_cancels_the_rows_under_way():
    held = []
    results = echo_model(lambda text, queue: text == "slow" and not held.append(queue)).chat().map(["slow"] * 3 + ["a"])
    assert next(results)[0] == 3 and not any(queue.cancelled for queue in held)
    results.close()
    assert [queue.cancelled for queue in held] == [True] * 3


def test_ctrl_c_cancels_the_rows_under_way():
    waiting = []

    def before(text, queue):
        waiting.append(queue)
        threading.Timer(0.05, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        return True

    with pytest.raises(KeyboardInterrupt):
        list(echo_model(before).chat().map(["a"]))
    assert waiting[0].cancelled


def test_it_works_inside_an_event_loop():
    async def cell():
        return texts(echo_model().chat().map(["a", "b"]))

    assert asyncio.run(cell()) == {0: "a", 1: "b"}


def test_the_tools_of_different_rows_run_at_once():
    both = threading.Barrier(2, timeout=30)

    async def double(number: int) -> int:
        """Doubles a number."""
        both.wait()
        return 2 * number

    def before(text, queue):
        if text.startswith("Double"):
            queue.put(rabbet.ToolCallEnd(0, rabbet.ToolCall("call", "double", {"number": int(text[-1])})))
            queue.put(rabbet.Finish("tool_calls", rabbet.Usage()))
            return True
        return False

    assert texts(echo_model(before).chat(tools=[double]).map(["Double 4", "Double 5"])) == {0: "8", 1: "10"}


def test_an_invalid_reply_is_retried():
    [(_, reply)] = rabbet.testing.scripted(["no", '{"echo": "a"}']).chat().map(["a"], schema=SCHEMA, use_grammar=False)
    assert reply.value == {"echo": "a"}


@pytest.mark.parametrize(
    ("rows", "options"),
    [("abc", {}), ({"prompt": "a"}, {}), ([], {"temperature": -1}), ([], {"close_on_length": True})],
)
def test_bad_arguments_are_refused_at_the_call(rows, options):
    with pytest.raises(rabbet.InvalidRequest):
        echo_model().chat().map(rows, **options)


@pytest.mark.parametrize(
    ("system", "options", "error"),
    [
        ("x" * 200, {}, rabbet.ContextOverflow),
        (None, {"regex": "("}, rabbet.InvalidRequest),
        (None, {"logit_bias": {10**6: 1}}, rabbet.InvalidRequest),
    ],
)
@pytest.mark.parametrize("size", [1, 10**9])
def test_what_would_fail_every_row_ends_the_job(system, options, error, size):
    with pytest.raises(error):
        next(rabbet.testing.noise(context=100).chat(system=system).map(map(str, range(size)), **options))


@pytest.mark.parametrize(
    ("settings", "options", "error"),
    [
        ({"system": "x" * (2 << 20)}, {}, rabbet.ContextOverflow),
        ({"system": "x" * 900, "overflow": "drop_turns"}, {}, rabbet.ContextOverflow),
        ({"system": "x" * 500, "overflow": "slide"}, {}, rabbet.InvalidRequest),
        ({}, {"schema": SCHEMA, "close_on_length": True, "max_tokens": 2}, rabbet.InvalidRequest),
        ({}, {"template_variables": {"messages": []}}, rabbet.InvalidRequest),
    ],
)
def test_even_a_short_job_marks_no_row_for_a_fault_of_its_own(settings, options, error):
    with pytest.raises(error):
        next(rabbet.testing.noise(context=800).chat(**settings).map(["a", "b"], **options))


def test_a_first_row_whose_own_system_message_cannot_slide_fails_alone():
    chat = rabbet.testing.scripted(["ok"], context=200).chat(overflow="slide")
    results = dict(chat.map([{"system": "x" * 120, "prompt": "a"}, "b"]))
    assert results[0].field == "overflow" and results[1].text == "ok"


def test_a_first_row_whose_prefill_rules_out_a_call_fails_alone():
    refusal = rabbet.InvalidRequest("the last message begins an answer, so no call can follow", "tool_choice")
    begun = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "begun"}]}
    results = dict(echo_model(failing(refusal, unless=lambda text: text == "b")).chat().map([begun, "b"]))
    assert results[0] is refusal and results[1].text == "b"


def test_a_long_history_that_can_be_dropped_is_not_blamed_for_a_long_row():
    history = [{"role": "user", "content": "x" * 300}, {"role": "assistant", "content": "y"}]
    chat = rabbet.testing.scripted([], context=200).chat(messages=history, overflow="drop_turns")
    assert [type(error) for _, error in chat.map(["a" * 300] * 130)] == [rabbet.ContextOverflow] * 130


def test_a_backend_that_dies_ends_the_job_and_fails_no_row():
    started, outcomes = count(), []
    model = echo_model(failing(rabbet.BackendError("gone"), unless=lambda text: next(started) < 50), slots=1)
    with pytest.raises(rabbet.BackendError, match="gone"):
        outcomes.extend(outcome for _, outcome in model.chat().map(map(str, count())))
    assert len(outcomes) >= 48 and sum(isinstance(outcome, Exception) for outcome in outcomes) == 0


@pytest.mark.parametrize("error", [RequestFailed("HTTP 500"), rabbet.InvalidRequest("HTTP 400")])
def test_rows_that_a_sound_backend_fails_do_not_end_the_job(error):
    results = dict(echo_model(failing(error, unless=lambda text: text != "bad")).chat().map(["bad"] * 99 + ["good"]))
    assert results.pop(99).text == "good" and results == dict.fromkeys(range(99), error)


def test_the_model_is_sent_the_rows_and_nothing_else():
    asked = []
    model = echo_model(failing(RequestFailed("HTTP 500"), unless=lambda text: asked.append(text)), slots=1)
    assert len(list(model.chat().map(["a", "b", "c"]))) == 3 and asked == ["a", "b", "c"]


@pytest.mark.parametrize("error", [RequestFailed("HTTP 500"), rabbet.InvalidRequest("HTTP 400")])
def test_a_server_that_fails_every_request_ends_the_job_and_fails_no_row(error):
    with pytest.raises(type(error)):
        next(echo_model(failing(error, unless=lambda text: False)).chat().map(map(str, count())))


def test_a_backend_that_dies_on_the_last_row_ends_the_job():
    model = echo_model(failing(rabbet.BackendError("gone"), unless=lambda text: text == "a"))
    results = model.chat().map(["a", "b"])
    assert next(results)[1].text == "a"
    with pytest.raises(rabbet.BackendError, match="gone"):
        next(results)


def test_a_last_row_that_breaks_only_its_own_reply_fails_alone(monkeypatch):
    def process_token(self, token, scores):
        raise ValueError("a fault in one reply")

    monkeypatch.setattr(ReplyProcessor, "process_token", process_token)
    [(_, error)] = rabbet.testing.scripted(["ok"]).chat().map(["a"])
    assert isinstance(error, rabbet.BackendError) and "a fault in one reply" in str(error)


def test_a_lost_connection_is_its_rows_failure_once_a_later_row_is_answered():
    error = rabbet.BackendError("reset")
    results = dict(echo_model(failing(error, unless=lambda text: text != "0"), slots=1).chat().map(map(str, range(9))))
    assert results.pop(0) is error and len(texts(results.items())) == 8


def test_any_number_of_rows_may_be_too_long():
    results = dict(rabbet.testing.scripted(["ok"], context=100).chat().map(["a" * 200] * 200 + ["b"]))
    assert results.pop(200).text == "ok" and {type(error) for error in results.values()} == {rabbet.ContextOverflow}


def test_rows_start_only_while_a_pass_has_room():
    model = rabbet.testing.scripted(["ok"] * 16)
    runtime, at_once = runtime_of(model), []
    decode = runtime.decode
    runtime.decode = lambda feeds: at_once.append(len(feeds)) or decode(feeds)
    assert len(list(model.chat().map([f"{n} " + "boats " * 200 for n in range(16)]))) == 16
    assert max(at_once) <= 2


def test_the_shared_prompt_is_read_once(model):
    chat = model.chat(system="You sort the post of a small harbour office, and answer each note with one word. " * 6)
    usages = [reply.usage for _, reply in chat.map([f"{n} boats" for n in range(20)], max_tokens=1)]
    shared = usages[0].prompt_tokens - 15
    assert len(usages) == 20 and sum(usage.cached_tokens < shared for usage in usages) == 1
