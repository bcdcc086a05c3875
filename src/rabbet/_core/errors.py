"""Everything that rabbet raises on purpose. Each message is one line that names the cause."""


class RabbetError(Exception):
    """The base of every rabbet error."""


class ModelError(RabbetError):
    """A model cannot be found, fetched, imported or loaded."""


class TemplateError(RabbetError):
    """A chat template is missing or malformed, or refuses the conversation."""


class SchemaError(RabbetError):
    """A schema is malformed or cannot be enforced. `path` is a JSON Pointer into it."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


class InvalidRequest(RabbetError):
    """A message or an option is wrong. `field` names it."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextOverflow(RabbetError):
    """The prompt leaves no room for a reply. One that is far too long is only estimated, to refuse it quickly."""

    def __init__(self, prompt_tokens: int, context: int, estimated: bool = False) -> None:
        super().__init__(prompt_tokens, context, estimated)
        self.prompt_tokens = prompt_tokens
        self.context = context
        self.advice = ""
        self._about = "about " if estimated else ""

    def __str__(self) -> str:
        count = f"{self._about}{self.prompt_tokens}"
        return f"the prompt has {count} tokens, which leaves no room in a context of {self.context}{self.advice}"


class InvalidOutput(RabbetError):
    """A reply holds no value that fits its schema. `text` is what the model wrote."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class Unsupported(RabbetError):
    """The request is sound, but this model or backend cannot honour it."""


class BackendError(RabbetError):
    """Generation or a server failed, or the model is closed."""


class RequestFailed(BackendError):
    """The backend has failed this one request, and may still answer others."""
