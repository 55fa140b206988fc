"""A chain of methods, as users write it: `yarn:factor=4+logn`."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from engine.errors import InputError, unknown_name
from engine.methods.codecs.codec import Codec
from engine.methods.compression import Compression
from engine.methods.eviction.rule import Eviction
from engine.methods.facets import CODEC, EVICTION, POSITIONS, PROMPT, SELECTION, Facet, Pieces
from engine.methods.parameters import AUTO, Numbers, Value, spell
from engine.methods.plugins import all_methods, explain
from engine.methods.positions.plan import Context, Plan
from engine.methods.registry import Method, evaluate_formula
from engine.methods.selection.decoding import TopBlocks
from engine.methods.selection.rule import Selection


@dataclass(frozen=True)
class Link:
    """One method of a chain, with the parameters that were set."""

    name: str
    settings: tuple[tuple[str, Value], ...] = ()

    @classmethod
    def of(cls, name: str, texts: Mapping[str, str]) -> "Link":
        if name not in all_methods():
            raise unknown_name("method", name, all_methods())
        return cls(name).updated({key: all_methods()[name].parse(key, text) for key, text in texts.items()})

    @property
    def method(self) -> Method:
        return all_methods()[self.name]

    def updated(self, values: Mapping[str, Value]) -> "Link":
        merged = {
            key: value for key, value in (dict(self.settings) | dict(values)).items() if value is not None
        }
        return Link(self.name, tuple((key, merged[key]) for key in self.method.parameters if key in merged))

    def resolved(self, ctx: Context, fit: bool = True) -> "Link":
        """With every default filled in, and if `fit` every auto."""
        with self.explained():
            return self.updated(self.method.resolve(dict(self.settings), ctx, fit))

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise InputError(f"cannot apply {self}: {explain(error)}") from error

    def __str__(self) -> str:
        settings = ",".join(f"{key}={spell(value)}" for key, value in self.settings)
        return f"{self.name}:{settings}" if settings else self.name


@dataclass(frozen=True)
class Chain:
    """A parsed spec: methods in the order in which they apply. It is plain data, and can be pickled."""

    links: tuple[Link, ...] = ()

    @classmethod
    def parse(cls, spec: str) -> "Chain":
        # The plus of an exponent, as in 1e+6, is followed by a digit.
        links = tuple(_parse_link(part, spec) for part in re.split(r"\+(?!\d)", spec))
        if late := next((link for link in links[1:] if link.method.strips), None):
            raise InputError(f"'{late}' discards all that comes before it in '{spec}'; put it first")
        chain = cls(links)
        for facet, action in ((EVICTION, "evict cache entries"), (CODEC, "round the cache")):
            if len(chain.of_facet(facet)) > 1:
                raise InputError(f"two methods in '{spec}' {action}; use one of them")
        if {"hidden", "seen"} <= {dict(link.settings).get("question") for link in chain._at_boundary}:
            raise InputError(f"'{spec}' has one boundary, so its question cannot be both hidden and seen")
        return chain

    def __str__(self) -> str:
        return "+".join(map(str, self.links))

    def self_contained(self) -> str:
        """The spec with each vector's values in place of its file."""
        links = (
            link.updated({key: Numbers(v.as_json) for key, v in link.settings if isinstance(v, Numbers)})
            for link in self.links
        )
        return "+".join(map(str, links))

    @property
    def strips(self) -> bool:
        return any(link.method.strips for link in self.links)

    @property
    def is_baseline(self) -> bool:
        return all(link.method.is_baseline for link in self.links)

    @property
    def has_plugin(self) -> bool:
        return any(link.method.source_hash for link in self.links)

    @property
    def needs_boundary(self) -> bool:
        """Whether it evicts, rounds or skips cache entries, and so needs a request's boundary."""
        return bool(self._at_boundary)

    @property
    def _at_boundary(self) -> list[Link]:
        return [link for facet in (SELECTION, EVICTION, CODEC) for link in self.of_facet(facet)]

    @property
    def sees_question(self) -> bool:
        """Whether the question is compressed with the context."""
        return any(dict(link.settings).get("question") == "seen" for link in self._at_boundary)

    @property
    def hides_question(self) -> bool:
        """Whether it compresses a context before the question is read."""
        return self.needs_boundary and not self.sees_question

    def of_facet(self, facet: Facet) -> list[Link]:
        return [link for link in self.links if link.method.facet is facet]

    def leaves_open(self, key: str) -> bool:
        """Whether a method has this parameter, and the spec does not set it."""
        return any(key in link.method.parameters.keys() - dict(link.settings) for link in self.links)

    def with_setting(self, key: str, text: str) -> "Chain":
        """Sets a parameter on each method that has it, unless the spec set it already."""
        takers = {link.method.facet: link.name for link in self.links if Chain((link,)).leaves_open(key)}
        # The methods that have a boundary share it, and so their question.
        if len(takers) > 1 and not (key == "question" and takers.keys() <= {SELECTION, EVICTION}):
            first, second, *_ = takers.values()
            raise InputError(
                f"{key} is a parameter of both {first} and {second}, which are different kinds of method. "
                f"Set it in the spec and not by a flag, as in {first}:{key}={text}"
            )
        return Chain(
            tuple(
                link.updated({key: link.method.parse(key, text)}) if Chain((link,)).leaves_open(key) else link
                for link in self.links
            )
        )

    def describe(self, ctx: Context) -> str:
        """All that decides the plans, at any length: defaults, vectors' values and plug-ins' source."""
        parts = []
        for link in (link.resolved(ctx, fit=False) for link in self.links):
            if self.sees_question and link.method.facet in (SELECTION, EVICTION):
                link = link.updated({"question": "seen"})
            vectors = {key: value.summary for key, value in link.settings if isinstance(value, Numbers)}
            source = link.method.current_hash()
            parts.append(str(link.updated(vectors)) + (f" (source {source})" if source else ""))
        return "+".join(parts)

    def reach(self, ctx: Context) -> float | None:
        """The length that the chain is made for, if its methods say. Each extends what those before reach."""
        reach = None
        for link in (link.resolved(ctx, fit=False) for link in self.links if link.method.reach):
            values = dict(link.settings)
            if AUTO in values.values():
                return math.inf
            with link.explained():
                link_reach = evaluate_formula(link.method.reach or "", ctx, values)
            reach = link_reach if reach is None else reach * link_reach / ctx.trained_len
        return reach

    def split(self, pieces: Pieces, ctx: Context) -> Pieces:
        """Applies the methods that decide which tokens run."""
        for link in self.of_facet(PROMPT):
            with link.explained():
                pieces = link.method(pieces, ctx, dict(link.settings))
        return pieces

    def compression(self, ctx: Context, boundary: int, layers: int) -> Compression:
        """Applies eviction, codec and selection to a context of `boundary` tokens in so many layers."""
        eviction, codec = Eviction(boundary, (boundary,) * layers), None
        for link in self.of_facet(EVICTION):
            with link.explained():
                eviction = link.method(eviction, ctx, dict(link.settings))
        for link in self.of_facet(CODEC):
            with link.explained():
                codec = link.method(Codec(), ctx, dict(link.settings))
        selection, prefill_method = self._selection(ctx, layers)
        if eviction.rolling and any(isinstance(rule, TopBlocks) for rule in selection.decode):
            raise InputError(
                f"'{self}' goes on evicting after the boundary, which would break up the blocks that it "
                "chooses among. Cut once, with every=0"
            )
        links = tuple(link.resolved(ctx) for link in self._at_boundary)
        return Compression(
            boundary, links, eviction if eviction.evicts else None, codec, selection, prefill_method
        )

    def _selection(self, ctx: Context, layers: int) -> tuple[Selection, Link | None]:
        """With the method that acts in prefill. Another may act after the boundary."""
        joined, prefill_method = Selection(layers), None
        for link in self.of_facet(SELECTION):
            with link.explained():
                own = link.method(Selection(layers), ctx, dict(link.settings))
            if (own.prefill and joined.prefill) or (own.decode and joined.decode):
                phase = "in prefill" if own.prefill and joined.prefill else "after the boundary"
                raise InputError(f"two methods in '{self}' choose keys {phase}; use one of them")
            joined = Selection(layers, joined.prefill or own.prefill, joined.decode or own.decode)
            prefill_method = link.resolved(ctx) if own.prefill else prefill_method
        return joined, prefill_method

    def apply(self, plan: Plan, ctx: Context) -> Plan:
        """Applies the positional methods."""
        start = plan
        for link in self.of_facet(POSITIONS):
            with link.explained():
                before, plan = plan, link.method(plan, ctx, dict(link.settings))
                plan = replace(plan, bands=tuple(plan.bands))
            if link.method.strips:
                start = plan
            elif before.bands != start.bands and plan.bands != before.bands:
                raise InputError(f"two methods in '{self}' set attention bands; use one of them")
            elif before.attend and plan.attend is not before.attend:
                raise InputError(f"two methods in '{self}' bring their own attention; use one of them")
            elif plan.freq is None and before.freq not in (None, start.freq):
                raise InputError(f"{link} removes the rotation that the rest of '{self}' scales")
        return plan


def split_values(text: str) -> list[str]:
    """At each comma that is not inside a vector's brackets."""
    parts: list[str] = []
    for piece in text.split(","):
        if parts and parts[-1].count("[") > parts[-1].count("]"):
            parts[-1] += f",{piece}"
        else:
            parts.append(piece)
    return parts


def _parse_link(text: str, spec: str) -> Link:
    name, _, settings = (part.strip() for part in text.partition(":"))
    name = name.lower().replace("_", "-")
    known = {key.lower(): key for key in all_methods()[name].parameters} if name in all_methods() else {}
    texts: dict[str, str] = {}
    for setting in split_values(settings) if settings else ():
        key, equals, value = (part.strip() for part in setting.partition("="))
        key = key.replace("-", "_")
        key = known.get(key.lower(), key)
        if not equals:
            raise InputError(f"cannot read '{spec}': write parameters as key=value, such as ntk:alpha=4")
        if key in texts:
            raise InputError(f"'{spec}' sets {key} twice")
        texts[key] = value
    return Link.of(name, texts)
