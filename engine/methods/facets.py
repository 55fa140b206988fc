"""The kinds of method. A facet is one thing about a request that a method can decide."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.methods.codecs.codec import Codec
from engine.methods.eviction.rule import Eviction
from engine.methods.positions.plan import Plan
from engine.methods.selection.rule import Selection
from engine.requests import Request


@dataclass(frozen=True)
class Pieces:
    """The requests that run in place of one request. Their results, joined in order, are its result."""

    requests: Sequence[Request]
    bos_ids: Sequence[int]  # what the tokenizer puts before a text
    cut_tokens: int = 0  # the most tokens of the request that any piece lacks


@dataclass(frozen=True)
class Facet:
    value_type: type  # a method of this facet is a function from such a value to another


PROMPT = Facet(Pieces)
POSITIONS = Facet(Plan)
EVICTION = Facet(Eviction)
CODEC = Facet(Codec)
SELECTION = Facet(Selection)
