"""Real clients, each of which does the job of tests/clients/test_one_server.py in its own manner."""

from typing import Literal

import anthropic
import openai
import pydantic
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings


class Contact(pydantic.BaseModel):
    name: str
    age: int


class Tide(pydantic.BaseModel):
    """The height of the tide at a port."""

    port: Literal["Brest", "Cork"]


def asking(*content):
    return [{"role": "user", "content": content[0] if len(content) == 1 else list(content)}]


def with_openai(job):
    client = openai.OpenAI(base_url=f"{job.url}/v1", api_key=job.key)
    chat, settings = client.chat.completions, {"model": job.text, "max_tokens": job.limit, "temperature": 0}
    messages, tools, ports = asking(job.question), [openai.pydantic_function_tool(Tide, name="tide")], []
    for choice in job.choices:
        chosen = {"type": "function", "function": {"name": choice}} if choice == "tide" else choice
        # Its stream helper raises when a reply is cut off, as the smallest model's often is.
        state, pieces = openai.lib.streaming.chat.ChatCompletionStreamState(), []
        for chunk in chat.create(**settings, messages=messages, tools=tools, tool_choice=chosen, stream=True):
            pieces += [event.delta for event in state.handle_chunk(chunk) if event.type == "content.delta"]
        messages.append(message := state.current_completion_snapshot.choices[0].message)
        for call in message.tool_calls or ():
            ports.append(Tide.model_validate_json(call.function.arguments).port)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": job.tide})
        if not message.tool_calls:
            break
    typed = chat.parse(**settings, messages=asking(job.person), response_format=Contact)
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{job.picture}"}}
    seen = chat.create(**settings | {"model": job.vision}, messages=asking(picture, {"type": "text", "text": job.look}))
    return {
        "ports": ports,
        "pieces": pieces,
        "contact": typed.choices[0].message.parsed.model_dump(),
        "seen": seen.choices[0].message.content,
        "vectors": [each.embedding for each in client.embeddings.create(model=job.embedding, input=job.sentences).data],
    }


def with_anthropic(job):
    client = anthropic.Anthropic(base_url=job.url, api_key=job.key)
    settings = {"model": job.text, "max_tokens": job.limit, "extra_body": {"temperature": 0}}
    messages, ports = asking(job.question), []
    tools = [{"name": "tide", "description": Tide.__doc__, "input_schema": Tide.model_json_schema()}]
    for choice in job.choices:
        chosen = {"type": "tool", "name": choice} if choice == "tide" else {"type": choice}
        with client.messages.stream(**settings, messages=messages, tools=tools, tool_choice=chosen) as stream:
            pieces, blocks = list(stream.text_stream), stream.get_final_message().content
        if not (calls := [block for block in blocks if block.type == "tool_use"]):
            break
        ports += [Tide(**call.input).port for call in calls]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": job.tide} for call in calls]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    typed = client.messages.parse(**settings, messages=asking(job.person), output_format=Contact)
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": job.picture}}
    look = asking(picture, {"type": "text", "text": job.look})
    seen = client.messages.create(**settings | {"model": job.vision}, messages=look)
    return {"ports": ports, "pieces": pieces, "contact": typed.parsed_output.model_dump(), "seen": seen.content[0].text}


def with_langchain_openai(job):
    server = {"base_url": f"{job.url}/v1", "api_key": job.key}
    embeddings = OpenAIEmbeddings(model=job.embedding, **server, check_embedding_ctx_length=False)
    return _with_langchain(job, ChatOpenAI, server) | {"vectors": embeddings.embed_documents(job.sentences)}


def with_langchain_anthropic(job):
    return _with_langchain(job, ChatAnthropic, {"base_url": job.url, "api_key": job.key})


def _with_langchain(job, connect, server):
    text, vision = (
        connect(model=name, **server, max_tokens=job.limit, temperature=0) for name in (job.text, job.vision)
    )
    messages, ports = [HumanMessage(job.question)], []

    @tool(args_schema=Tide)
    def tide(port):
        ports.append(port)
        return job.tide

    for choice in job.choices:
        chosen = {"type": choice} if choice == "none" and connect is ChatAnthropic else choice
        first, *rest = chunks = list(text.bind_tools([tide], tool_choice=chosen).stream(messages))
        if not (message := sum(rest, first)).tool_calls:
            break
        messages += [message, *map(tide.invoke, message.tool_calls)]
    picture = {"type": "image", "base64": job.picture, "mime_type": "image/png"}
    return {
        "ports": ports,
        "pieces": [chunk.text for chunk in chunks if chunk.text],
        "contact": text.with_structured_output(Contact).invoke(job.person).model_dump(),
        "seen": vision.invoke([HumanMessage([picture, {"type": "text", "text": job.look}])]).text,
    }
