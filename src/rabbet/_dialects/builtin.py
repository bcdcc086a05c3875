"""Dialects that probing cannot detect. One is used only for a template whose own calls it parses back."""

from rabbet._dialects.dialect import Arguments, Calls, Dialect, Span

GENERIC_CALLS = Calls(opener='<tool_call>\n{"name": "', header='$name", "arguments": ', trailer="}\n</tool_call>")
"""For a template that neither writes calls nor explains them."""

_NEXT_MESSAGE = "<|end|><|start|>assistant"

# The template puts the recipient before the channel. The models mostly put it after, and may announce a call in text.
_HARMONY = Dialect(
    reasoning=Span("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    texts=(
        Span("<|channel|>final<|message|>", ""),
        Span("<|channel|>final <|constrain|>json<|message|>", ""),
        Span("<|channel|>commentary<|message|>", _NEXT_MESSAGE),
    ),
    calls=tuple(
        Calls(opener=opener, header=f"$name{channel}{kind}<|message|>", several=False)
        for opener, channel in (
            (" to=functions.", "<|channel|>commentary"),
            ("<|channel|>commentary to=functions.", ""),
            ("<|channel|>analysis to=functions.", ""),
        )
        for kind in (" json", " <|constrain|>json", "<|constrain|>json", "")
    ),
    ends=("<|return|>", "<|call|>"),
)

# Every section opens with the same token, so probing cannot tell where the assistant's header ends.
_NAMED_SECTIONS = Dialect(
    reasoning=Span("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    texts=(Span("<|open|>response<|sep|>", "<|close|>response<|sep|>"),),
    calls=(
        Calls(
            opener='<|open|>tools<|sep|><|open|>call tool="',
            header='$name" index="$index"<|sep|>',
            arguments=Arguments(
                opener='<|open|>argument key="',
                assign='" type="number"<|sep|>',
                typed={kind: f'" type="{kind}"<|sep|>' for kind in ("string", "boolean", "null", "array", "object")},
                separator='<|close|>argument<|sep|><|open|>argument key="',
                closer="<|close|>argument<|sep|><|close|>call<|sep|>",
                empty="<|close|>call<|sep|>",
                bare_strings=True,
            ),
            separator='<|open|>call tool="',
            closer="<|close|>tools<|sep|>",
        ),
    ),
    ends=("<|close|>message<|sep|>",),
)

_COMPACT = Arguments(assign='":', separator=',"', comma=",", colon=":")


def _content_blocks(header: str, closer: str) -> Dialect:
    """The template names a tool before its call and again inside. Models may leave out the first."""
    call, separator = '<|content_invoke_tool_json|>{"name":"', "<|end_message|><|message_model|>"
    return Dialect(
        reasoning=Span(f"{header}<|content_thinking|>", closer),
        texts=(Span(f"{header}<|content_text|>", closer),),
        calls=tuple(
            Calls(opener=opener, header=f'{named}$name","args":', arguments=_COMPACT, trailer="}", separator=separator)
            for opener, named in ((header, f"$name{call}"), (header + call, ""))
        ),
        ends=("<|end_message|><|content_model_end_sampling|>",),
    )


_NAMESPACE = "]<]minimax[>["

# Tags that are named for their keys, and nest, have no fixed markup for probing to find.
_NESTED_TAGS = Dialect(
    reasoning=Span("<mm:think>", "</mm:think>"),
    calls=(
        Calls(
            opener=f'{_NAMESPACE}<tool_call>\n{_NAMESPACE}<invoke name="',
            header='$name">',
            arguments=Arguments(notation="elements", fence=_NAMESPACE, closer=f"{_NAMESPACE}</invoke>"),
            trailer="\n",
            separator=f'{_NAMESPACE}<invoke name="',
            closer=f"{_NAMESPACE}</tool_call>",
        ),
    ),
    ends=("[e~[",),
)

BUILTIN = (
    ("<|channel|>", _HARMONY),
    ("<|open|>", _NAMED_SECTIONS),
    ("<|content_invoke_tool_json|>", _content_blocks("", "<|end_message|><|message_model|>")),
    ("<|content_invoke_tool_json|>", _content_blocks("<|message_model|>", "<|end_message|>")),
    (_NAMESPACE, _NESTED_TAGS),
)
"""Each with markup that a template must hold, for it to be tried."""
