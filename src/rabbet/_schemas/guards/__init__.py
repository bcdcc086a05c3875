"""Enforces, while a value is being written, what its grammar cannot say."""

from rabbet._schemas.graph.node import Node, Site
from rabbet._schemas.guards.keywords import KeywordGuard
from rabbet._schemas.guards.rules import KNOWN, RuleSelector
from rabbet._schemas.guards.tracker import Tracker
from rabbet._schemas.shapes import Shape


def start(root: Node, guarded: frozenset[Site], shape: Shape) -> Tracker:
    """The guard of an empty answer. Any number of replies can share it."""
    return KeywordGuard(shape, RuleSelector(root, guarded).rule(root, whole=False)) if guarded else Tracker(shape)


def unguarded(root: Node, inexact: frozenset[Site]) -> list[str]:
    """JSON Pointers to the keywords that even guards leave to the validator."""
    return sorted(f"{node.path}/{keyword}" for node, keyword in inexact if keyword not in KNOWN)
