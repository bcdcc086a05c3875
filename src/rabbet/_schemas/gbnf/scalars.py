"""Strings and numbers of a shape. Each comes with the keywords that it leaves out."""

import math
from fractions import Fraction

from rabbet._schemas import regex
from rabbet._schemas.gbnf import formats
from rabbet._schemas.gbnf.numbers import HUGE, Numbers, Range
from rabbet._schemas.gbnf.rules import Term
from rabbet._schemas.gbnf.shapes import Shape
from rabbet._schemas.gbnf.strings import Strings
from rabbet._schemas.node import Site
from rabbet._schemas.regex import MAX_COUNT

_MAX_PATTERN = 10_000


def string(strings: Strings, shape: Shape) -> tuple[Term, list[Site]]:
    """GBNF cannot intersect, so one pattern or format is enforced, and the lengths where they fold into it."""
    tree: regex.Regex = regex.ANYTHING
    missed, said = [], set()
    for node, keyword in shape.sites("pattern") + shape.sites("format"):
        given = node.keywords[keyword]
        if tree == regex.ANYTHING:
            tree, exact = pattern(given) if keyword == "pattern" else _format(given)
            if exact:
                said.add((keyword, given))
        if (keyword, given) not in said:
            missed.append((node, keyword))
    least, most = counts(shape, "Length", missed)
    fitted = regex.within(tree, least, math.inf if most is None else most)
    if not fitted:
        low, high = regex.lengths(tree)
        missed += shape.sites(*["minLength"] * (least > low), *["maxLength"] * (most is not None and most < high))
    return strings.any if fitted == regex.ANYTHING else strings.matching(fitted or tree), missed


def pattern(text: str) -> tuple[regex.Regex, bool]:
    return regex.parse(text) if len(text) <= _MAX_PATTERN else (regex.ANYTHING, False)


def counts(shape: Shape, what: str, missed: list[Site]) -> tuple[int, int | None]:
    """The least and the greatest `Length` or number of `Items`. One too great to spell joins `missed`."""
    least, most = max(shape.all(f"min{what}"), default=0), min(shape.all(f"max{what}"), default=None)
    if least > MAX_COUNT:
        least = 0
        missed += shape.sites(f"min{what}")
    if most is not None and most > MAX_COUNT:
        most = None
        missed += shape.sites(f"max{what}")
    return least, most


def number(numbers: Numbers, shape: Shape) -> tuple[Term, list[Site]]:
    steps = [(site, site[0].keywords["multipleOf"]) for site in shape.sites("multipleOf")]
    whole = "number" not in shape.types or any(step % 1 == 0 for _, step in steps)
    missed = [site for site, step in steps if not (whole and step == 1)]
    lows, highs = shape.sites("minimum", "exclusiveMinimum"), shape.sites("maximum", "exclusiveMaximum")
    # A huge bound either lies beyond the digits that are allowed, or leaves no number that has so few.
    low, above = max(map(_bound, lows), default=(None, False))
    high, below = min(map(_bound, highs), key=lambda bound: (bound[0], not bound[1]), default=(None, False))
    if (low or 0) > HUGE or (high or 0) < -HUGE:
        return numbers.reals(Range())[0], missed + lows + highs + shape.sites("type")
    bounds = Range(low, high, above, below)
    term, exact = (numbers.integers(bounds), True) if whole else numbers.reals(bounds)
    return term, missed if exact else missed + lows + highs


def _bound(site: Site) -> tuple[Fraction, bool]:
    node, keyword = site
    return Fraction(str(node.keywords[keyword])), keyword.startswith("exclusive")


def _format(name: str) -> tuple[regex.Regex, bool]:
    known = formats.EXACT.get(name) or formats.LOOSE.get(name)
    return regex.parse(f"^({known})$")[0] if known else regex.ANYTHING, name in formats.EXACT
