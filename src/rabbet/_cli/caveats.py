"""Names the fields of a reply that are not the model's own answer."""

import rabbet


def caveats(reply: "rabbet.Reply") -> list[str]:
    said = {"Cut short or filled in": reply.closed, "The schema overruled the model at": reply.overruled}
    return [f"{what}: {', '.join(path or '/' for path in paths)}" for what, paths in said.items() if paths]
