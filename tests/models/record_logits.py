"""Record transformers' logits in logits.json, for test_logits.py.

In an environment of its own: pip install torch transformers && python tests/models/record_logits.py
"""

import json
import tempfile
from pathlib import Path

import tiny
import torch
import transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [
    {"role": "user", "content": "Ada Lovelace was born in London on 10 December 1815. Where and when was she born?"},
    {"role": "assistant", "content": '{"city": "London", "year": 1815}'},
]


def logits(name, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def rounded(values):
    return values.double().round(decimals=3).tolist()


def record_smollm():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    text = tokenizer.apply_chat_template(MESSAGES, tokenize=False)
    tokens = tokenizer.encode(text)
    top = logits(SMOLLM, tokens).topk(8)
    return {"text": text, "tokens": tokens, "top_ids": top.indices.tolist(), "top_logits": rounded(top.values)}


def record_tiny(overrides):
    with tempfile.TemporaryDirectory() as folder:
        return rounded(logits(tiny.write_model(Path(folder), **overrides), tiny.TOKENS)[-4:, :16])


if __name__ == "__main__":
    record = {"versions": {"transformers": transformers.__version__, "torch": torch.__version__}}
    record["smollm"] = record_smollm()
    record |= {name: record_tiny(overrides) for name, overrides in tiny.VARIANTS.items()}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in record.items())
    Path(__file__).with_name("logits.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
