"""The Idefics3 architecture, which is SmolVLM's: a Llama, a SigLIP encoder, and one matrix between them."""

from typing import Any

from gguf import VisionProjectorType
from pydantic import BaseModel

from rabbet._models.importer import multimodal
from rabbet._models.importer.multimodal import Composite, text_config
from rabbet._models.importer.source import Count, Source, parse_settings, unsupported
from rabbet._models.importer.tensors import Layout, StoredTensor

_CONNECTOR = "connector.modality_projection.proj.weight"
_ENCODER_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


class _Config(BaseModel):
    vision_config: dict[str, Any]
    scale_factor: Count = 2
    tie_word_embeddings: bool = False


def read_idefics(raw: dict[str, Any], source: Source) -> Composite:
    config = parse_settings(_Config, raw)
    encoder = multimodal.read_encoder(_ENCODER_DEFAULTS | config.vision_config)
    pixels, pooling = multimodal.read_preprocessor(source), config.scale_factor
    if not pixels.size.longest_edge:
        raise unsupported(f"it has no {multimodal.PREPROCESSOR} that gives an image's longest_edge")

    def plan_projector(text_width: int, stored: dict[str, StoredTensor]) -> multimodal.Projector:
        connector: Layout = {_CONNECTOR: ("mm.model.fc.weight", (text_width, encoder.hidden_size * pooling**2))}
        tensors = multimodal.plan_tensors(encoder, pooling, connector, stored)
        return multimodal.make_header(VisionProjectorType.IDEFICS3, encoder, pixels, pooling, text_width), tensors

    text = text_config(raw | {"architectures": None}, "llama")
    return Composite(text | {"tie_word_embeddings": config.tie_word_embeddings}, plan_projector)
