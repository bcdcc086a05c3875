import asyncio
import base64
import dataclasses
import datetime
import enum
import functools
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, TypedDict

import pydantic
import pytest
from support.fakes import recording_prompts

import rabbet
from rabbet._chat.tools import MAX_TOOLS, Toolbox
from rabbet.testing import scripted

GIF = rabbet.Image(base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"), "image/gif")


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def declared(name, **function):
    return {"type": "function", "function": {"name": name, **function}}


def tool_of(source):
    return Toolbox.of([source], None).tools[0]


def history(chat):
    return [(m.role, m.text, *(c.name for c in m.tool_calls)) for m in chat.messages]


def results(chat):
    return [message.text for message in chat.messages if message.role == "tool"]


def tide(port: str):
    return f"4 m at {port}"


BREST, CORK = call("tide", port="Brest"), call("tide", port="Cork")
BOTH = f"{BREST}\n{CORK}"
AFTER_BREST = [("user", "?"), ("assistant", "", "tide"), ("tool", "4 m at Brest")]


@pytest.fixture(params=["plain", "async", "plain in a loop"])
def send(request):
    async def blocking(chat, *text, **options):
        return chat.send(*text, **options)

    if request.param == "plain":
        return rabbet.Chat.send
    coroutine = rabbet.Chat.asend if request.param == "async" else blocking
    return lambda *arguments, **options: asyncio.run(coroutine(*arguments, **options))


class Unit(enum.Enum):
    METRES = "m"
    FEET = "ft"


@dataclasses.dataclass
class Book:
    title: str


class Shelf(TypedDict):
    books: list[Book]


class Tree(pydantic.BaseModel):
    children: list["Tree"]


@pytest.mark.parametrize(
    "sections",
    [
        "Args:\n    port (str): Where\n        to look.\n\nReturns:\n    Metres.",
        "Parameters\n----------\nport : str\n    Where\n    to look.\n\nReturns\n-------\nfloat",
        ":param port: Where\n    to look.\n:returns: Metres.",
    ],
)
def test_descriptions_come_from_the_docstring(sections):
    def height(port: str): ...

    height.__doc__ = f"Tells the tide.\n\n{sections}"
    assert (tool := tool_of(height)).description == "Tells the tide."
    assert tool.parameters["properties"] == {"port": {"type": "string", "description": "Where to look."}}


def test_the_schema_holds_what_the_signature_says_and_no_more():
    def find(
        title: Annotated[str, "Its name"],
        shelf: "Shelf",
        _count: Annotated[int, pydantic.Field(ge=1, description="How many")] = 1,
        unit: Unit = Unit.FEET,
        schema=pydantic.Field({"title": "x"}),  # noqa: B008
        marker=Ellipsis,
    ) -> "Unknown": ...  # noqa: F821

    def closed(**properties):
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    assert tool_of(find).parameters == closed(
        title={"type": "string", "description": "Its name"},
        shelf=closed(books={"type": "array", "items": closed(title={"type": "string"})}),
        _count={"type": "integer", "minimum": 1, "default": 1, "description": "How many"},
        unit={"type": "string", "enum": ["m", "ft"], "default": "ft"},
        schema={"default": {"title": "x"}},
        marker={},
    ) | {"required": ["title", "shelf"]}


def test_arguments_arrive_converted():
    seen = []

    def plant(day: datetime.date, /, tree: Tree, *, unit: Unit = Unit.FEET, marker=seen.append):
        seen.extend([day, tree, unit, marker])

    scripted([call("plant", day="2024-02-29", tree={"children": [{"children": []}]}), ""]).chat(tools=[plant]).send("?")
    assert seen == [datetime.date(2024, 2, 29), Tree(children=[Tree(children=[])]), Unit.FEET, seen.append]


def test_any_callable_is_a_tool(send):
    class Harbour:
        def depth(self, port: str):
            return "method"

        async def __call__(self, port: "str"):
            """Asks the harbour."""
            return "object"

    def query(connection: "Unknown", port: str, *, key: "Unknown"):  # noqa: F821
        return connection + key

    @functools.cache
    def cached(port: "Annotated[str, 'A port']"):
        return "cached"

    tools = [Harbour().depth, Harbour(), functools.partial(query, "part", key="ial"), cached]
    names = ["depth", "Harbour", "query", "cached"]
    chat = scripted(["\n".join(call(name, port="Brest") for name in names), ""]).chat(tools=tools)
    send(chat, "?")
    assert results(chat) == ["method", "object", "partial", "cached"]
    assert [tool_of(tool).description for tool in tools] == ["", "Asks the harbour.", "", ""]
    assert all([*tool_of(tool).parameters["properties"]] == ["port"] for tool in tools)


def starred(*ports): ...
def unresolved(port: "Harbour"): ...  # noqa: F821
def opaque(port: str, lock: threading.Thread): ...
def yielding():
    yield


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        (tide, "must be a list"),
        (["tide"], r"tools\[0\] must be a function"),
        ([lambda: 1], "lambda"),
        ([starred], r"\*ports"),
        ([unresolved], "hint of port.*Harbour"),
        ([opaque], "type of lock"),
        ([yielding], "yields"),
        ([tide, declared("tide")], "two tools are named tide"),
        ([{"type": "web_search"}], "web_search"),
        ([{"type": "function"}], "function must be an object"),
        ([declared(None)], "name"),
        ([declared("high tide")], "high tide"),
        ([declared("t" * 129)], "128"),
        ([declared("tide", description=5)], "description"),
        ([declared("tide", strict="yes")], "strict"),
        ([declared("tide", parameters="{}")], "of an object"),
        ([declared("tide", parameters={"type": "array"})], "of an object"),
        ([declared("tide", parameters={"default": {1}})], "not JSON"),
        ([declared("tide", parameters=functools.reduce(lambda s, _: {"not": s}, range(200), {}))], "deeper"),
        ([declared(f"t{number}") for number in range(MAX_TOOLS + 1)], f"up to {MAX_TOOLS}"),
    ],
)
def test_a_bad_tool_is_refused_at_once(tools, cause):
    with pytest.raises(rabbet.InvalidRequest, match=cause):
        scripted([]).chat(tools=tools)


def test_a_dict_is_copied_and_needs_no_parameters():
    parameters = {"properties": {}}
    tool = tool_of(declared("tide", parameters=parameters))
    parameters["properties"]["late"] = {}
    assert tool.parameters == {"properties": {}}
    assert tool_of(declared("ping")).parameters == {"type": "object", "properties": {}}


def test_what_cannot_be_enforced_is_refused_if_strict_and_else_relaxed():
    parameters = {"properties": {"to": {"properties": {"zip": {"$ref": "other.json"}}}}}
    others = [declared(f"t{number}") for number in range(19)]
    with pytest.raises(rabbet.SchemaError, match="ship") as raised:
        scripted([]).chat(tools=[*others, declared("ship", parameters=parameters, strict=True)])
    assert raised.value.path == "/properties/to/properties/zip/$ref"
    reply = scripted([BREST, ""]).chat(tools=[tide, declared("ship", parameters=parameters)]).send("?")
    assert len(reply.relaxed) == 1 and reply.relaxed[0].startswith("ship: /")


def test_rounds_make_one_stream_and_one_reply():
    model = scripted([f"First.{BREST}", CORK, "Done."])
    prompts, chat = recording_prompts(model), model.chat(tools=[tide])
    events = list(stream := chat.stream("?", logprobs=True))
    reply = stream.reply

    def of(kind):
        return [event for event in events if isinstance(event, kind)]

    assert reply.text == "".join(event.text for event in of(rabbet.TextDelta)) == "First.\n\nDone."
    assert [event.index for event in of(rabbet.ToolCallStart | rabbet.ToolCallEnd)] == [0, 0, 1, 1]
    assert [event.call for event in of(rabbet.ToolResult)] == [event.call for event in of(rabbet.ToolCallEnd)]
    assert of(rabbet.Finish) == events[-1:] and (reply.finish_reason, reply.tool_calls) == ("stop", ())
    assert "".join(logprob.token for logprob in reply.logprobs).replace("<|im_end|>", "") == f"First.{BREST}{CORK}Done."
    assert reply.usage.completion_tokens >= len(f"First.{BREST}{CORK}Done.")
    assert [message.text for message in chat.messages] == ["?", "First.", "4 m at Brest", "", "4 m at Cork", "Done."]
    assert reply.new_messages == tuple(chat.messages) and "4 m at Cork" in prompts[-1]


def test_plain_functions_stay_off_the_event_loop():
    def where():
        return threading.current_thread() is threading.main_thread()

    chat = scripted([call("where"), ""]).chat(tools=[where])
    asyncio.run(chat.asend("?"))
    assert results(chat) == ["false"]


@pytest.mark.parametrize(
    ("outcome", "told"),
    [
        (None, "null"),
        (["é", Book("A"), datetime.date(2024, 1, 2)], '["é", {"title": "A"}, "2024-01-02"]'),
        (Ellipsis, '"Ellipsis"'),
        (b"\xff", "Error: the call ran, but the result of act cannot be shown"),
        (KeyError("Brest"), "Error: KeyError: 'Brest'"),
        (StopIteration(), "Error: RuntimeError"),
    ],
)
def test_whatever_a_function_does_becomes_its_result(send, outcome, told):
    def act():
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    chat = scripted([call("act"), "Done."]).chat(tools=[act])
    assert send(chat, "?").text == "Done." and results(chat)[0].startswith(told)


@pytest.mark.parametrize(("value", "content"), [(GIF, (GIF,)), (["Here:", GIF], ("Here:", GIF))])
def test_an_image_goes_to_the_model_as_an_image(value, content):
    def look():
        return value

    chat = scripted([call("look")]).chat(tools=[look])
    with pytest.raises(rabbet.Unsupported, match="reads text only"):
        chat.send("?")
    assert chat.messages[-1].content == content


def test_refused_arguments_go_back_without_approval_being_asked():
    def tide(port: Annotated[str, pydantic.AfterValidator(int)]): ...

    chat = scripted([BREST, ""]).chat(tools=[tide], approve=pytest.fail)
    [result] = [event for event in chat.stream("?") if isinstance(event, rabbet.ToolResult)]
    assert result.failed and result.text.startswith("Error: the arguments were refused: /port")


@pytest.mark.parametrize(
    ("verdict", "told"),
    [
        (True, "4 m at Brest"),
        ("too far", "The call was denied: too far"),
        (None, "The call was denied."),
        (1, "denied."),
    ],
)
def test_only_true_approves(send, verdict, told):
    async def later(call):
        return verdict

    for approve in (later, lambda call: verdict):
        chat = scripted([BREST, ""]).chat(tools=[tide], approve=approve)
        send(chat, "?")
        assert results(chat)[0].endswith(told)


def test_calls_past_the_last_round_are_handed_back_and_can_be_run_later():
    chat = scripted([BREST] * 8 + [CORK, "Done."]).chat(tools=[tide])
    reply = chat.send("?")
    assert (reply.finish_reason, [c.arguments for c in reply.tool_calls]) == ("tool_calls", [{"port": "Cork"}])
    assert len(results(chat)) == 8
    assert [message.text for message in chat.send().new_messages] == ["4 m at Cork", "Done."]


@pytest.mark.parametrize("choice", ["required", "tide"])
def test_a_model_that_had_to_call_may_then_answer(choice):
    assert scripted([BREST, "Done."]).chat(tools=[tide]).send("?", tool_choice=choice).text == "Done."


def test_the_value_is_that_of_the_last_generation():
    chat = scripted([BREST, '{"title": "A"}', BREST]).chat(tools=[tide])
    assert chat.send("?", schema=Book).value == Book("A")
    with pytest.raises(rabbet.InvalidOutput, match="ends in tool calls"):
        _ = chat.send("?", schema=Book, max_tool_rounds=0).value


def test_functions_run_and_calls_of_dicts_are_handed_back():
    chat = scripted([f"{call('ping')}\n{BREST}", "Done."]).chat(tools=[tide, declared("ping")])
    [ping] = chat.send("?").tool_calls
    assert (ping.name, results(chat)) == ("ping", ["4 m at Brest"])
    for wrong, cause in [(None, ping.id), ({}, ping.id), ({ping.id: 1, "other": 2}, "other"), ([1], "must map")]:
        with pytest.raises(rabbet.InvalidRequest, match=cause):
            chat.send(tool_results=wrong)
    count = chat.count_tokens("And?", tool_results={ping.id: {"up": True}})
    reply = chat.send("And?", tool_results={ping.id: {"up": True}})
    assert [message.text for message in reply.new_messages] == ['{"up": true}', "And?", "Done."]
    assert reply.usage.prompt_tokens == count


def test_a_new_message_passes_over_waiting_calls():
    chat = scripted([f"{call('ping')}\n{BREST}", "Fine."]).chat(tools=[tide, declared("ping")])
    chat.send("?", max_tool_rounds=0)
    assert chat.count_tokens() < chat.count_tokens("Never mind")
    chat.send("Never mind")
    assert results(chat) == ["The call was not run."] * 2


def test_nothing_runs_when_the_reply_is_cut():
    chat = scripted([BOTH]).chat(tools=[tide])
    reply = chat.send("?", max_tokens=BOTH.index("rk"))
    assert reply.finish_reason == "length" and [c.complete for c in reply.tool_calls] == [True, False]
    assert history(chat) == AFTER_BREST[:2]


def test_a_fork_keeps_its_tools_and_a_whole_loop_is_redone_or_undone():
    chat = scripted([BREST, "One.", CORK, "Two."]).chat(tools=[tide])
    chat.send("?")
    fork = chat.fork()
    assert fork.regenerate().text == "Two."
    assert (results(chat), results(fork)) == (["4 m at Brest"], ["4 m at Cork"])
    assert len(fork.undo()) == 4 and fork.messages == []


@pytest.mark.parametrize(
    ("last_read", "keep_partial", "kept"),
    [
        (rabbet.ToolCallEnd, False, []),
        (rabbet.ToolCallEnd, True, []),
        (rabbet.ToolResult, False, AFTER_BREST),
        (rabbet.ToolResult, True, AFTER_BREST),
    ],
)
def test_cancel_keeps_the_calls_that_ran_and_no_others(last_read, keep_partial, kept):
    chat = scripted([BOTH]).chat(tools=[tide])
    with chat.stream("?", keep_partial=keep_partial) as stream:
        next(event for event in stream if isinstance(event, last_read))
    assert (stream.reply.finish_reason, stream.reply.tool_calls) == ("cancelled", ())
    assert history(chat) == kept and stream.reply.new_messages == tuple(chat.messages)


@pytest.mark.parametrize("keep_partial", [False, True])
def test_a_stream_dropped_in_a_later_round_keeps_the_earlier_ones(keep_partial):
    chat = scripted([BREST, "Done."]).chat(tools=[tide])
    for event in chat.stream("?", keep_partial=keep_partial):
        if isinstance(event, rabbet.TextDelta):
            break
    assert history(chat) == AFTER_BREST + [("assistant", "D")] * keep_partial


def test_an_error_keeps_the_calls_that_ran_and_the_chat_goes_on():
    chat = scripted([BOTH, "Done."]).chat(tools=[tide], approve=lambda call: {"Brest": True}[call.arguments["port"]])
    with pytest.raises(KeyError):
        chat.send("?")
    assert history(chat) == AFTER_BREST and chat.send().text == "Done."


def test_results_can_be_sent_again_after_an_error():
    chat = scripted([call("ping"), "Done."], context=2000).chat(tools=[declared("ping")])
    [ping] = chat.send("?").tool_calls
    with pytest.raises(rabbet.ContextOverflow):
        chat.send(tool_results={ping.id: "x" * 3000})
    assert chat.send(tool_results={ping.id: "x"}).text == "Done."


def test_cancel_from_another_thread_waits_for_the_running_function():
    began, go_on = threading.Event(), threading.Event()

    def tide(port: str):
        began.set()
        assert go_on.wait(30)
        return f"4 m at {port}"

    chat = scripted([BOTH]).chat(tools=[tide])
    stream = chat.stream("?")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(lambda: stream.reply)
        assert began.wait(30)
        stream.cancel()
        with pytest.raises(rabbet.InvalidRequest, match="still running"):
            chat.send("Too soon")
        go_on.set()
    assert reply.result().finish_reason == "cancelled" and history(chat) == AFTER_BREST


def test_a_call_cancelled_while_it_waits_for_approval_never_runs():
    chat = scripted([BREST]).chat(tools=[tide], approve=lambda call: stream.cancel() or True)
    stream = chat.stream("?")
    assert not any(isinstance(event, rabbet.ToolResult) for event in stream) and chat.messages == []


def test_an_interrupted_call_says_so():
    def stop():
        raise KeyboardInterrupt

    async def hang():
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    chat = scripted([call("stop"), call("hang")]).chat(tools=[stop, hang])
    with pytest.raises(KeyboardInterrupt):
        chat.send("?")
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(chat.asend())
    assert ["interrupted" in result for result in results(chat)] == [True, True]


def test_the_example_agent_runs_on_a_real_model(smollm):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / "agent.py", smollm]
    done = subprocess.run(command, input="y\n" * 3, capture_output=True, text=True, timeout=240, check=True)
    assert "The shop has" in done.stdout or "Ordered" in done.stdout
