"""A chain of methods, as users write it: `yarn:factor=4+logn`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from engine.errors import InputError, unknown_name
from engine.positions import methods
from engine.positions.plan import Context, Plan
from engine.positions.registry import METHODS, Value


@dataclass(frozen=True)
class Link:
    """One method of a chain, with the parameters that were set."""

    name: str
    settings: tuple[tuple[str, Value], ...] = ()

    @classmethod
    def of(cls, name: str, texts: Mapping[str, str]) -> "Link":
        if name not in METHODS:
            raise unknown_name("method", name, METHODS)
        values = {key: METHODS[name].parse(key, text) for key, text in texts.items()}
        return cls(name, tuple((key, values[key]) for key in METHODS[name].defaults if key in values))

    def __str__(self) -> str:
        settings = ",".join(f"{key}={_spell(value)}" for key, value in self.settings)
        return f"{self.name}:{settings}" if settings else self.name


@dataclass(frozen=True)
class Scaling:
    links: tuple[Link, ...] = ()

    @classmethod
    def parse(cls, spec: str) -> "Scaling":
        # The plus of an exponent, as in 1e+6, is followed by a digit.
        links = tuple(_parse_link(part, spec) for part in re.split(r"\+(?!\d)", spec))
        if cls(links[1:]).strips:
            raise InputError(f"'none' discards all that comes before it in '{spec}'; put it first")
        return cls(links)

    def __str__(self) -> str:
        return "+".join(map(str, self.links))

    @property
    def strips(self) -> bool:
        return any(METHODS[link.name].function is methods.none for link in self.links)

    def leaves_open(self, key: str) -> bool:
        """Whether a method has this parameter, and the spec does not set it."""
        return any(key in METHODS[link.name].defaults.keys() - dict(link.settings) for link in self.links)

    def with_setting(self, key: str, text: str) -> "Scaling":
        """Sets a parameter on each method that has it, unless the spec set it already."""

        def updated(link: Link) -> Link:
            if key not in METHODS[link.name].defaults:
                return link
            return Link.of(link.name, {key: text} | {name: _spell(value) for name, value in link.settings})

        return Scaling(tuple(map(updated, self.links)))

    def with_defaults(self) -> "Scaling":
        """The same chain with every fixed default spelled out."""
        filled = ((link, {**METHODS[link.name].defaults, **dict(link.settings)}) for link in self.links)
        return Scaling(
            tuple(
                Link(link.name, tuple(item for item in settings.items() if item[1] is not None))
                for link, settings in filled
            )
        )

    def apply(self, plan: Plan, ctx: Context) -> Plan:
        start = plan
        for link in self.links:
            function = METHODS[link.name].function
            try:
                before, plan = plan, function(plan, ctx, **dict(link.settings))
            except ValueError as error:
                raise InputError(f"cannot apply {link}: {error}") from error
            if function is methods.none:
                start = plan
            elif before.bands != start.bands and plan.bands != before.bands:
                raise InputError(f"two methods in '{self}' set attention bands; use one of them")
            elif plan.freq is None and before.freq not in (None, start.freq):
                raise InputError(f"{link} removes the rotation that the rest of '{self}' scales")
        return plan


def _parse_link(text: str, spec: str) -> Link:
    name, _, settings = (part.strip() for part in text.partition(":"))
    texts: dict[str, str] = {}
    for setting in settings.split(",") if settings else ():
        key, equals, value = (part.strip() for part in setting.partition("="))
        key = key.lower().replace("-", "_")
        if not equals:
            raise InputError(f"cannot read '{spec}': write parameters as key=value, such as ntk:alpha=4")
        if key in texts:
            raise InputError(f"'{spec}' sets {key} twice")
        texts[key] = value
    return Link.of(name.lower().replace("_", "-"), texts)


def _spell(value: Value) -> str:
    return repr(value).lower().removesuffix(".0")
