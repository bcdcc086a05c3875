"""The models on this machine, and the names that they answer to."""

import difflib
import hashlib
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

from rabbet._core.errors import ModelError
from rabbet._models import other_stores, store
from rabbet._models.files import LocalModel, ModelFiles

_LONGEST = 300  # characters of a name that are compared
_SUGGESTED = 3
_LIKENESS = 0.8


def local_models() -> list[LocalModel]:
    """rabbet's own, and then other programs'. Of two with one name, only the first."""
    own = [LocalModel(entry.name, entry.aliases, entry.files) for entry in store.entries()]
    models: dict[str, LocalModel] = {}
    for model in (*own, *other_stores.models()):
        models.setdefault(model.name, model)
    return list(models.values())


def aliases_of(files: ModelFiles) -> tuple[str, ...]:
    return next((model.aliases for model in local_models() if model.files == files), ())


def by_shown_name(models: Sequence[LocalModel]) -> dict[str, LocalModel]:
    """An imported folder goes by its last part, with a digest of its path if another has that name too."""
    names = [Path(model.name).name if Path(model.name).is_absolute() else model.name for model in models]
    uses = Counter(names)
    return {
        name if uses[name] == 1 or name == model.name else f"{_digest(model.name)}/{name}": model
        for name, model in zip(names, models, strict=True)
    }


def matching(name: str, aliases: Mapping[str, Collection[str]]) -> list[str]:
    """The keys that the name means: in full, or else without their owner, their tag, or both."""
    if name in aliases:
        return [name]
    wanted = plain(name)
    in_full = [key for key in aliases if wanted == plain(key)] or [key for key in aliases if wanted in aliases[key]]
    if in_full or not wanted:
        return in_full[:1]
    for form in (_short_forms, _untagged_forms):
        if found := [key for key in aliases if any(wanted in form(full) for full in (plain(key), *aliases[key]))]:
            return found
    return []


def plain(name: str) -> str:
    return name.casefold().removeprefix("https://").removeprefix("hf.co/").removeprefix("huggingface.co/")


def ambiguous(name: str, found: Iterable[str]) -> ModelError:
    return ModelError(f"{name:.100} could be {' or '.join(found)}: write one of those")


def suggestion(name: str, names: Iterable[str]) -> str:
    """The end of a message about an unknown name. Empty if no other is like it."""
    written = _bare(name[-_LONGEST:])
    likeness = {each: _likeness(written, _bare(each)) for each in names if each != name}
    close = sorted((each for each in likeness if likeness[each] >= _LIKENESS), key=lambda each: -likeness[each])
    return f"; did you mean {' or '.join(close[:_SUGGESTED])}?" if close else ""


def _likeness(written: str, known: str) -> float:
    family = known.partition("-")[0]  # people leave out the size
    is_part = len(written) >= 4 and (written in known or difflib.get_close_matches(written, [family], 1, _LIKENESS))
    return max(difflib.SequenceMatcher(None, written, known).ratio(), _LIKENESS * bool(is_part))


def _short(full: str) -> tuple[str, str]:
    """Without the owner. LM Studio also leaves out the word that GGUF repositories end in."""
    name, colon, tag = full.partition(":")
    name = Path(name).name
    return name + colon + tag, name.removesuffix("-gguf") + colon + tag


# A server asks for these with every request. Only models' names are cached, and nothing of a request.
_short_forms = cache(_short)


@cache
def _untagged_forms(full: str) -> tuple[str, ...]:
    return _untagged(full), *_short(_untagged(full))


def _untagged(full: str) -> str:
    return full.partition(":")[0]


def _bare(name: str) -> str:
    return _short(_untagged(plain(name)))[1]


def _digest(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:6]
