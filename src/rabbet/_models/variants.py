"""Choose one model among a repository's GGUF files."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from rabbet._core.errors import ModelError
from rabbet._models.files import gguf_stem, part_names
from rabbet._models.names import HubName

_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|K|P|NL|X{0,2}[SML]))*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
_FLOATS = ("BF16", "F16", "FP16", "F32", "FP32")
_PREFERRED = ("Q4_K_M", "Q4_K", "Q4_K_S", "Q4_0", "MXFP4", "MXFP4_MOE", "IQ4_XS", "Q5_K_M", "Q6_K", "Q8_0", *_FLOATS)
_PREFERRED_PROJECTORS = ("F16", "FP16", "Q8_0", "BF16", "F32", "FP32")
# Projectors and draft heads are GGUFs too, and are named after their quantisation like any model.
_HEADS = "(?:mtp|dflash|eagle3|dspark)-"
_COMPANION = re.compile(rf"mmproj|(?:^|/){_HEADS}", re.IGNORECASE)
# As in llama.cpp, the word may also come later, in lower case. In upper case it marks a model with its head inside.
_HEAD_WITHIN = re.compile(rf"{_HEADS}[^/]*$")


@dataclass(frozen=True)
class Variant:
    files: tuple[str, ...]
    tags: tuple[str, ...]  # Each selects this variant and no other. The first is the one to show.


def find_variants(filenames: Sequence[str]) -> list[Variant]:
    # Where a model is there both whole and split, the whole file comes later and wins.
    ggufs = sorted(_models(filenames), key=lambda name: -len(part_names(name)))
    files = {gguf_stem(name): part_names(name) for name in ggufs}
    quants = {_quant(stem) for stem in files}
    tags = {stem: _possible_tags(stem, quants) for stem in files}
    uses = Counter(tag.casefold() for possible in tags.values() for tag in possible)
    return [
        Variant(files[stem], (*(tag for tag in tags[stem] if uses[tag.casefold()] == 1), files[stem][0]))
        for stem in sorted(files)
    ]


def default_variant(variants: Sequence[Variant]) -> Variant | None:
    if len(variants) == 1:
        return variants[0]
    return next((variant for quant in _PREFERRED for variant in variants if quant in variant.tags), None)


def choose_variant(name: HubName, variants: Sequence[Variant]) -> Variant:
    if name.tag is None:
        chosen, problem = default_variant(variants), "has no obvious default"
    else:
        matches = (variant for variant in variants if name.tag.casefold() in map(str.casefold, variant.tags))
        chosen, problem = next(matches, None), f"has no single model tagged {name.tag}"
    if chosen is None:
        choices = ", ".join(variant.tags[0] for variant in variants)
        raise ModelError(f"{name.repo} {problem}: write {name.repo}:TAG with one of {choices}")
    return chosen


def choose_projector(variant: Variant, filenames: Sequence[str]) -> str | None:
    """The projector whose name says most of this model, and nothing that is true only of the repository's others."""
    own = _words(variant.files[0])
    foreign = {word for name in _models(filenames) for word in _words(name)} - own
    projectors = [name for name in filenames if "mmproj" in name.lower() and name.lower().endswith(".gguf")]

    def rank(name: str) -> tuple[int, int, str]:
        return -len(_words(name) & own), (*_PREFERRED_PROJECTORS, _quant(name)).index(_quant(name)), name

    return min((name for name in projectors if not _words(name) & foreign), key=rank, default=None)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[A-Z0-9]+(?:\.\d[A-Z0-9]*)?", _QUANT.sub("", gguf_stem(name).upper())))


def _models(filenames: Sequence[str]) -> list[str]:
    """Where every name has a head's word in it, the word is part of the model's name."""
    possible = list(filter(_may_be_model, filenames))
    return [name for name in possible if not _HEAD_WITHIN.search(name)] or possible


def _may_be_model(name: str) -> bool:
    if not name.lower().endswith(".gguf") or _COMPANION.search(name):
        return False
    # "x-Q4_K_M-imatrix.gguf" is a model made with an importance matrix; "x-F16.imatrix.gguf" is the matrix.
    filename = PurePosixPath(name).name
    return "imatrix" not in filename.lower() or _quant(filename) not in (None, *_FLOATS)


def _quant(stem: str) -> str | None:
    found: list[str] = _QUANT.findall(stem.upper())
    return found[-1] if found else None


def _possible_tags(stem: str, repo_quants: set[str | None]) -> list[str]:
    quant = _quant(stem)
    tags = [quant] if quant else []
    if quant and (plain := quant.removeprefix("UD-")) not in repo_quants:
        tags.append(plain)
    return tags if stem.upper() == quant else [*tags, stem]
