"""A setting is declared once, as a field of a dataclass. Its flag, its key and its keyword come from that."""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from types import UnionType
from typing import Any, get_args, get_origin


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


@dataclass(frozen=True)
class Setting:
    group: str  # its heading in --help
    metavar: str | None
    help: str | None
    parse: Callable[[str], Any] | None = None  # checks and converts one value's text. Default: its type
    choices: Sequence[str] = ()
    bare: object = None  # its value when the flag is given alone, or the key is true
    keys: tuple[str, ...] = ()  # what users call it. Default: its name
    many: bool = False  # it takes a list. Default: if its type is one
    name: str = ""  # of its field

    @property
    def is_switch(self) -> bool:
        return self.parse is bool

    def read(self, written: object) -> Any:
        """The value of a flag's text, or of what TOML or Python gave. Raises ArgumentTypeError."""
        if isinstance(written, bool) and (self.is_switch or self.bare is not None):
            return (self.is_switch or self.bare) if written else None
        values = written if isinstance(written, list) else [written]
        if self.is_switch or not values or any(isinstance(each, dict | None) for each in values):
            wanted = "true or false" if self.is_switch else "a value"
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {written!r}")
        if len(values) > 1 and not self.many:
            raise argparse.ArgumentTypeError(f"takes one value, not {written!r}")
        texts = (each if isinstance(each, str) else json.dumps(each, default=str) for each in values)
        parsed = [self.read_text(text) for text in texts]
        return parsed if self.many else parsed[0]

    def read_text(self, text: str) -> Any:
        try:
            value = (self.parse or str)(text)
        except ValueError as error:
            if self.parse not in (int, float):
                raise
            wanted = "a whole number" if self.parse is int else "a number"
            raise argparse.ArgumentTypeError(f"must be {wanted}, not '{text}'") from error
        if self.choices and value not in self.choices:
            raise argparse.ArgumentTypeError(f"must be one of {', '.join(self.choices)}, not '{text}'")
        return value


def setting(
    group: str,
    metavar: str | None,
    help: str | None,
    parse: Callable[[str], Any] | None = None,
    *,
    default: object = None,
    **more: Any,
) -> Any:
    """Declares a field as a setting. `more` are further fields of `Setting`."""
    return field(default=default, metadata={"setting": Setting(group, metavar, help, parse, **more)})


def settings_of(owner: type[Any], *groups: str) -> list[Setting]:
    """Those that a dataclass declares, or only those of some groups."""
    found = []
    for each in fields(owner):
        if (declared := each.metadata.get("setting")) and (declared.group in groups or not groups):
            kind = get_args(each.type)[0] if isinstance(each.type, UnionType) else each.type
            is_list = get_origin(kind) is list
            found.append(
                replace(
                    declared,
                    name=each.name,
                    keys=declared.keys or (each.name,),
                    many=declared.many or is_list,
                    parse=declared.parse or (get_args(kind)[0] if is_list else kind),
                )
            )
    return found


def add_flags(parser: argparse.ArgumentParser, settings: Iterable[Setting], as_text: bool = False) -> None:
    """Each flag defaults to None, so that a given one stands out. `as_text` leaves values for `read`."""
    groups: dict[str, Any] = {"": parser}
    for each in settings:
        if each.group not in groups:
            groups[each.group] = parser.add_argument_group(each.group)
        how: dict[str, Any] = {"action": "store_true"}
        if not each.is_switch:
            how = {
                "nargs": "+" if each.many else None if each.bare is None else "?",
                "const": each.bare,
                "type": None if as_text else each.read_text,
                "metavar": each.metavar or f"{{{','.join(each.choices)}}}",
            }
        groups[each.group].add_argument(
            *map(flag, each.keys), dest=each.name, default=None, help=each.help, **how
        )
