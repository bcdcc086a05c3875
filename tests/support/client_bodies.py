"""What real clients send unasked, after their sources."""

from support.requesting import HELLO, TIDE

CALLS = [{"id": "c", "type": "function", "index": 0, "function": {"name": "tide", "arguments": "{}"}}]
BARE = {"type": "function", "name": "time", "parameters": {}, "strict": False, "output_schema": {"type": "string"}}


def history(assistant=None, result=None):
    called = {"role": "assistant", "content": None, "tool_calls": CALLS} | (assistant or {})
    return [*HELLO, called, {"role": "tool", "tool_call_id": "c", "content": "4 m"} | (result or {})]


CHATS = {
    "LiteLLM": {
        "messages": history(
            {"function_call": None, "images": [], "thinking_blocks": [], "provider_specific_fields": {"refusal": None}},
            {"name": "tide", "cache_control": {"type": "ephemeral"}},
        ),
        "extra_body": {}, "thinking": {"type": "enabled", "budget_tokens": 64}, "safety_identifier": "a",
        "tools": [TIDE | {"cache_control": {"type": "ephemeral"}}], "stream_options": {"include_usage": True},
    },
    "opencode": {
        "messages": history({"reasoning_content": "Hm.", "reasoning_details": []}), "tools": [TIDE],
        "promptCacheKey": "a", "reasoningSummary": "auto", "include": ["reasoning.encrypted_content"], "store": False,
        "usage": {"include": True}, "chat_template_args": {"enable_thinking": True}, "verbosity": "low",
        "thinking": {"type": "enabled", "clear_thinking": False}, "reasoning_effort": "medium", "max_tokens": 32000,
    },
    "Open WebUI": {
        "num_ctx": 2048, "num_keep": 24, "num_batch": 512, "num_gpu": 0, "num_thread": 2, "use_mmap": True, "tfs_z": 1,
        "use_mlock": False, "keep_alive": "5m", "mirostat": 0, "mirostat_eta": 0.1, "mirostat_tau": 5, "think": True,
        "repeat_last_n": 64, "repeat_penalty": 1.1, "max_tokens": -2, "chat_id": "a", "function_calling": "native",
        "user": {"name": "Ada", "id": "a", "role": "admin"}, "stream_response": True,
    },
    "Continue": {
        "messages": history({"content": " ", "reasoning": "Hm.", "reasoning_details": [{"signature": "s"}]}),
        "prediction": {"type": "content", "content": "Well"}, "stop": [], "tools": [TIDE], "parallel_tool_calls": False,
    },
    "a client that passes its own spelling on too": {
        "messages": history({"toolCalls": CALLS, "reasoningContent": ""}, {"toolCallId": "c"}),
        "maxTokens": 9, "max_tokens": 9, "stopSequences": [], "toolChoice": "auto", "tool_choice": "auto",
    },
}  # fmt: skip
RESPONSES = {
    "Codex": {
        "instructions": "Code.", "tools": [BARE], "tool_choice": "auto", "parallel_tool_calls": False, "store": False,
        "reasoning": {"effort": "medium", "summary": "auto"}, "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a", "client_metadata": {"session_id": "a"}, "text": {"verbosity": "low"},
    },
    "Vercel's AI SDK": {
        "text": {"format": {"type": "json_schema", "strict": True, "name": "response", "schema": {"const": 1}}},
        "max_output_tokens": 9, "service_tier": "auto", "prompt_cache_retention": "24h", "truncation": "auto",
        "prompt_cache_options": {"mode": "implicit", "ttl": "30m"}, "user": "a", "metadata": {}, "include": [],
    },
}  # fmt: skip

CACHED = {"cache_control": {"type": "ephemeral"}}
MESSAGES_TIDE = {"name": "tide", "input_schema": {"type": "object", **TIDE["function"]["parameters"]}}
CLAUDE_CODE = {
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli;"},
        {"type": "text", "text": "Write code.", **CACHED},
    ],
    "tools": [MESSAGES_TIDE | CACHED], "metadata": {"user_id": "a"}, "max_tokens": 32000,
    "thinking": {"type": "adaptive", "display": "omitted"}, "output_config": {"effort": "high"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
}  # fmt: skip
