"""Descriptions of what probing cannot see. One is used only for a template whose own turns it reads back."""

from rabbet._dialects.description import Arguments, Calls, Dialect, Span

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

WRITTEN = (_HARMONY, _NAMED_SECTIONS)
