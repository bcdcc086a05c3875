"""From the keywords that came out loose, to those that guards must enforce."""

from rabbet._schemas.compiler.cases import NEGATION
from rabbet._schemas.node import Node, Site
from rabbet._schemas.normalise import reachable, subschemas

# Their subschemas hold for a value or a part of it, whatever else is true.
_UNCONDITIONAL = {"allOf", "properties", "patternProperties", "additionalProperties", "prefixItems", "items"}
_NEGATING = {"not", "oneOf", "if"}
_GOVERNED_BY = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}


def blame(root: Node, loose: set[Site]) -> frozenset[Site]:
    """A keyword below a choice or a condition need not hold, so the choice or condition answers for it."""
    if not loose:
        return frozenset()
    parents: dict[Node, list[Site]] = {}
    for node in reachable(root, lambda node: (part for _, part in subschemas(node))):
        for keyword, part in subschemas(node):
            parents.setdefault(part, []).append((node, keyword))
    sites = {(node, keyword) for node, keyword in loose if keyword != NEGATION}
    negated = _sites_above({node for node, keyword in loose if keyword == NEGATION}, parents)
    sites |= {site for site in negated if site[1] in _NEGATING}
    sites |= {site for site in _sites_above({node for node, _ in sites}, parents) if site[1] not in _UNCONDITIONAL}
    sites = {(node, _GOVERNED_BY.get(keyword, keyword)) for node, keyword in sites}

    def binding(node: Node) -> list[Node]:
        return [
            part for keyword, part in subschemas(node) if keyword in _UNCONDITIONAL and (node, keyword) not in sites
        ]

    bound = set(reachable(root, binding))
    return frozenset((node, keyword) for node, keyword in sites if node in bound and keyword in node.keywords)


def _sites_above(nodes: set[Node], parents: dict[Node, list[Site]]) -> set[Site]:
    sites: set[Site] = set()
    pending = list(nodes)
    while pending:
        for site in parents.get(pending.pop(), ()):
            if site not in sites:
                sites.add(site)
                pending.append(site[0])
    return sites
