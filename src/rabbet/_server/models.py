"""Which of the server's models a request means."""

from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass

from rabbet._backends.encoding import KIND_NAMES
from rabbet._chat.model import Model
from rabbet._core.errors import InvalidRequest, ModelError
from rabbet._models.catalog import suggestion
from rabbet._pool.pool import ModelPool, Use
from rabbet._server.api import HttpError, Json
from rabbet._server.settings import Settings


@dataclass(frozen=True)
class Choice:
    use: Use
    adapter: str | None = None  # if the request has named one as its model, as in vLLM

    @property
    def name(self) -> str:
        return self.adapter or self.use.name

    def with_adapter(self, body: Json) -> Json:
        if not self.adapter:
            return body
        if body.get("adapter", self.adapter) != self.adapter:
            raise InvalidRequest("model and adapter name different adapters: give one", "adapter")
        return body | {"adapter": self.adapter}

    async def hold(self, in_use: AsyncExitStack) -> Model:
        """Waits, on no thread, until the model is loaded."""
        try:
            return await in_use.enter_async_context(self.use)
        except ModelError as error:
            raise HttpError(500, str(error), "model_load_failed", "model", {"X-Should-Retry": "false"}) from None


def pool_of(models: Model | ModelPool, settings: Settings) -> ModelPool:
    pool = models if isinstance(models, ModelPool) else ModelPool({settings.name: models})
    names = Counter(each for name, facts in pool.describe().items() for each in (name, *facts["adapters"]))
    if twice := next((name for name in names if names[name] > 1), None):
        raise InvalidRequest(
            f"an adapter needs a name of its own, since clients give it as the model: {twice} is taken"
        )
    return pool


def find_model(pool: ModelPool, described: dict[str, Json], name: object) -> Choice:
    """A name is only ever compared with the pool's, so a request can neither download a model nor open a path."""
    bases = {adapter: base for base, facts in described.items() for adapter in facts["adapters"]}
    if isinstance(name, str) and name in bases:
        return Choice(pool.use(bases[name]), name)
    try:
        return Choice(pool.use(name if isinstance(name, str) else ""))
    except ModelError as error:
        # A lone model answers to any name, but it must not pass for an adapter whose name is misspelt.
        meant = suggestion(name, bases) if isinstance(name, str) and bases else ""
        if len(names := pool.names) == 1 and not meant:
            return Choice(pool.use(names[0]))
        if not isinstance(name, str):
            raise InvalidRequest("model must be a string", "model") from None
        adapters = f" (adapters: {', '.join(bases)}{meant})" if bases else ""
        raise HttpError(404, f"{error}{adapters}", "model_not_found", "model") from None


def choose_model(pool: ModelPool, name: object, kind: str) -> Choice:
    """Without a name, the only model of that kind. One of another kind is refused before it takes any memory."""
    described = pool.describe()
    kinds = {each: facts["kind"] for each, facts in described.items()}
    suited = [each for each in kinds if kinds[each] == kind]
    offer = f"name one of {', '.join(suited)}" if suited else "the server has none"
    if name in (None, "") and len(kinds) != 1:
        if len(suited) != 1:
            raise InvalidRequest(f"model is required, and must be {KIND_NAMES[kind]}: {offer}", "model")
        name = suited[0]
    choice = find_model(pool, described, name)
    if (found := kinds.get(choice.use.name, kind)) != kind:
        raise InvalidRequest(
            f"{choice.name} is {KIND_NAMES[found]}, and this route needs {KIND_NAMES[kind]}: {offer}", "model"
        )
    return choice
