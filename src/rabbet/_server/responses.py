"""Events and replies in the shapes of OpenAI's chat completions."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from rabbet._chat.reply import Reply
from rabbet._errors import BackendError, InvalidOutput, RabbetError
from rabbet._events import (
    ChannelDelta,
    Event,
    Finish,
    Logprob,
    TextDelta,
    ToolCallDelta,
    ToolCallStart,
    Usage,
    Written,
)
from rabbet._messages import REASONING
from rabbet._server.requests import Completion

Json = dict[str, Any]


def whole(completion: Completion, model: str) -> Json:
    reply = completion.stream.reply
    choice = {
        "index": 0,
        "message": _message(reply),
        "logprobs": _logprobs(reply.logprobs) if completion.reports_logprobs else None,
        "finish_reason": reply.finish_reason,
    }
    return {
        **_heading("chat.completion", model),
        "choices": [choice],
        "usage": _usage(reply.usage),
        **_caveats(reply),
    }


async def chunks(completion: Completion, first: Event, model: str) -> AsyncIterator[str]:
    heading = _heading("chat.completion.chunk", model)

    def chunk(delta: Json, logprobs: Sequence[Logprob] = (), reason: str | None = None, **extra: Any) -> str:
        choice = {
            "index": 0,
            "delta": delta,
            "logprobs": _logprobs(logprobs) if logprobs else None,
            "finish_reason": reason,
        }
        return _data({**heading, "choices": [choice], **extra})

    with completion.stream as stream:
        yield chunk({"role": "assistant", "content": ""})
        event = first
        try:
            while not isinstance(event, Finish):
                if isinstance(event, Written) and ((delta := _delta(event)) or event.logprobs):
                    yield chunk(delta, event.logprobs)
                event = await anext(stream)
        except RabbetError as error:
            yield _data(failure(error)[1])
            return
    yield chunk({}, event.logprobs, event.reason, **_caveats(stream.reply))
    if completion.reports_usage:
        yield _data({**heading, "choices": [], "usage": _usage(event.usage)})
    yield "data: [DONE]\n\n"


def failure(error: RabbetError) -> tuple[int, Json]:
    ours = isinstance(error, BackendError)
    kind = "server_error" if ours else "invalid_request_error"
    fault = {"message": str(error), "type": kind, "param": getattr(error, "field", None), "code": None}
    if isinstance(error, InvalidOutput):
        fault |= {"code": "invalid_output", "text": error.text}
    return 500 if ours else 400, {"error": fault}


def _message(reply: Reply) -> Json:
    calls = [_call(call.id, call.name, call.text) for call in reply.tool_calls]
    optional = {"reasoning_content": reply.reasoning, "tool_calls": calls}
    content = None if calls and not reply.text else reply.text
    return {"role": "assistant", "content": content} | {key: value for key, value in optional.items() if value}


def _delta(event: Event) -> Json:
    match event:
        case TextDelta(text):
            return {"content": text}
        case ChannelDelta(channel, text) if channel == REASONING:
            return {"reasoning_content": text}
        case ToolCallStart(index, call_id, name):
            return {"tool_calls": [{"index": index, **_call(call_id, name, "")}]}
        case ToolCallDelta(index, text):
            return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
    return {}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _caveats(reply: Reply) -> Json:
    """What OpenAI's shapes have no place for, where there is anything to say."""
    caveats: Json = {name: paths for name, paths in (("relaxed", reply.relaxed), ("closed", reply.closed)) if paths}
    return caveats | ({"valid": False, "problem": reply._problem} if reply._failed else {})


def _heading(kind: str, model: str) -> Json:
    return {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _logprobs(logprobs: Sequence[Logprob]) -> Json:
    def entry(logprob: Logprob) -> Json:
        return {"token": logprob.token, "logprob": logprob.logprob, "bytes": list(logprob.bytes)}

    return {"content": [{**entry(each), "top_logprobs": [entry(other) for other in each.top]} for each in logprobs]}


def _data(payload: Json) -> str:
    return f"data: {json.dumps(payload)}\n\n"
