"""Record transformers' logits in logits.json, for test_logits.py and test_families.py.

In an environment of its own:

    pip install torch transformers && cd tests && python -m models.record_logits
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from support import checkpoints, families

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [
    {"role": "user", "content": "Ada Lovelace was born in London on 10 December 1815. Where and when was she born?"},
    {"role": "assistant", "content": '{"city": "London", "year": 1815}'},
]


def load(name):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values()), found
    return model


def logits(name, tokens):
    with torch.no_grad():
        return load(name)(torch.tensor([tokens])).logits[0]


def rounded(values):
    return values.double().round(decimals=3).tolist()


def record_smollm():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    text = tokenizer.apply_chat_template(MESSAGES, tokenize=False)
    tokens = tokenizer.encode(text)
    top = logits(SMOLLM, tokens).topk(8)
    return {"text": text, "tokens": tokens, "top_ids": top.indices.tolist(), "top_logits": rounded(top.values)}


def record_tiny(write, overrides):
    with tempfile.TemporaryDirectory() as folder:
        return rounded(logits(write(Path(folder), **overrides), checkpoints.TOKENS)[-4:, :16])


def record_image():
    pixels = torch.tensor(families.PIXELS / 127.5 - 1, dtype=torch.float32).permute(2, 0, 1)[None]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model = load(families.write_wrapped(Path(folder), families.GEMMA3)).model
        return rounded(model.multi_modal_projector(model.vision_tower(pixels).last_hidden_state)[0])


if __name__ == "__main__":
    record = {"versions": {"transformers": transformers.__version__, "torch": torch.__version__}}
    record["smollm"] = record_smollm()
    record |= {
        name: record_tiny(checkpoints.write_model, overrides) for name, overrides in checkpoints.VARIANTS.items()
    }
    record |= {name: record_tiny(families.write_model, overrides) for name, overrides in families.VARIANTS.items()}
    record["gemma3 image"] = record_image()
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in record.items())
    Path(__file__).with_name("logits.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
