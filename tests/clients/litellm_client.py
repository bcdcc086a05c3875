"""Does the job of test_one_server.py with LiteLLM, and prints what came of it as JSON.    usage: PROVIDER JOB"""

import json
import sys
from types import SimpleNamespace

import litellm
import pydantic


class Contact(pydantic.BaseModel):
    name: str
    age: int


litellm.suppress_debug_info = True  # or it prints a link for each model that it does not know
provider, job = sys.argv[1], SimpleNamespace(**json.loads(sys.argv[2]))
server = {"api_base": job.url + ("/v1" if provider == "openai" else ""), "api_key": job.key}
port = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cork"]}}, "required": ["port"]}
tide = {"name": "tide", "description": "The height of the tide at a port.", "parameters": port}


def ask(model, messages, **options):
    return litellm.completion(f"{provider}/{model}", messages, **server, max_tokens=job.limit, temperature=0, **options)


messages, ports = [{"role": "user", "content": job.question}], []
for choice in job.choices:
    chosen = {"type": "function", "function": {"name": choice}} if choice == "tide" else choice
    chunks = list(
        ask(job.text, messages, tools=[{"type": "function", "function": tide}], tool_choice=chosen, stream=True)
    )
    messages.append(message := litellm.stream_chunk_builder(chunks).choices[0].message)
    for call in message.tool_calls or ():
        ports.append(json.loads(call.function.arguments)["port"])
        messages.append({"role": "tool", "tool_call_id": call.id, "content": job.tide})
    if not message.tool_calls:
        break

typed = ask(job.text, [{"role": "user", "content": job.person}], response_format=Contact)
picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{job.picture}"}}
seen = ask(job.vision, [{"role": "user", "content": [picture, {"type": "text", "text": job.look}]}])
outcome = {
    "ports": ports,
    "pieces": [piece for chunk in chunks for each in chunk.choices if (piece := each.delta.content)],
    "contact": Contact.model_validate_json(typed.choices[0].message.content).model_dump(),
    "seen": seen.choices[0].message.content,
}
if provider == "openai":
    embedded = litellm.embedding(f"openai/{job.embedding}", job.sentences, **server)
    outcome["vectors"] = [each["embedding"] for each in embedded.data]
print(json.dumps(outcome))
