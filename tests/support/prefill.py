"""Runs a job in each way, and counts the prompt tokens that the model really computes, whatever its usage says."""

import json
from itertools import pairwise, takewhile
from typing import Annotated

from pydantic import AfterValidator
from support.echo import Quiet

from rabbet import Schema
from rabbet._batch.job import run_job
from rabbet._batch.settings import Settings


class PrefillCount:
    def __init__(self, model):
        self.computed = {}  # for each of the engine's sequences, in the order in which they began
        engine = model.backend._engine
        run = engine.run

        def counting(batch):
            for sequence, feed in batch.items():
                pending = len(sequence.tokens) - len(sequence.appended) - sequence.entry.num_computed
                self.computed[sequence] = self.computed.get(sequence, 0) + min(len(feed.tokens), max(0, pending))
            return run(batch)

        engine.run = counting

    @property
    def total(self):
        return sum(self.computed.values())

    @property
    def prompts(self):
        return [list(sequence.request.prompt) for sequence in self.computed]

    @property
    def shared(self):
        """The tokens that all prompts begin with."""
        return _common_length(*self.prompts)

    @property
    def least(self):
        """The total if no beginning of a prompt were computed twice. A retry can take less, by reusing the reply."""
        return sum(
            len(prompt) - _common_length(before, prompt) for before, prompt in pairwise([[], *sorted(self.prompts)])
        )


def ways_to_run(instruction, schema, texts, **options):
    """By name, functions of a model, an empty folder and the `PrefixFiles`. The replies do not matter."""
    brief = {"max_tokens": 2, **options}
    system = {"role": "system", "content": instruction}
    examples = [
        system,
        {"role": "user", "content": "Kim Roy, 30."},
        {"role": "assistant", "content": '{"name": "Kim Roy"}'},
    ]
    conversations = [[*examples, {"role": "user", "content": text}] for text in texts]
    shaped = {"response_format": {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}, **brief}
    rows, template = [{"text": text} for text in texts], instruction + "\n\n{text}"
    joined = [template.replace("{text}", text) for text in texts]
    # Each second document is read in parts, under another schema than those that are read whole.
    documents = [" ".join([text] * (1 + 7 * (index % 2))) for index, text in enumerate(texts[:4])]

    def job(rows, options=brief, **settings):
        def run(model, folder, files):
            if rows is documents:
                (source := folder / "documents").mkdir()
                for index, text in enumerate(documents):
                    (source / f"{index}.txt").write_text(text)
            else:
                (source := folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            given = Settings(options=options, **settings)
            run_job(lambda: model, source, folder / "out.jsonl", given, Quiet(), prefix_files=files)

        return run

    def requests(conversations):
        bodies = [{"messages": messages, **shaped} for messages in conversations]
        return job([{"custom_id": str(index), "body": body} for index, body in enumerate(bodies)], options={})

    def mapped(schema, **options):
        return lambda model, *_: list(model.chat().map(joined, schema=schema, **options))

    compiled = Schema(schema)
    # A part whose reply is cut off would cancel the others, so this schema's replies are short.
    flag = {"type": "object", "properties": {"found": {"type": "boolean", "description": str(schema)}}}
    return {
        "system": job(texts, system=instruction, schema=compiled),
        "template": job(rows, prompt=template, schema=compiled),
        "examples": job([{"messages": messages} for messages in conversations], schema=compiled),
        "documents": job(documents, {}, prompt=template, schema=Schema(flag), part_size=200),
        "openai": requests(conversations),
        "openai-one-message": requests([{"role": "user", "content": text}] for text in joined),
        "map": mapped(schema, **brief),
        "map-retries": mapped(Annotated[bool, AfterValidator(_refuse)], max_retries=2),
    }


def _refuse(value):
    raise ValueError("it is wrong")


def _common_length(*prompts):
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False)))
