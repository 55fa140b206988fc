"""Messages are written with flags. Before one is shown, each flag is respelled as the user gave it."""

import re
from dataclasses import dataclass, field

from engine.eval.settings import METHOD_PREFIX, Given, Settings
from evalsuite.settings import flag

# Backticks hold a command for the user to type, which stays as it is.
_COMMAND_OR_FLAG = re.compile(r"`[^`]*`|(?<![^\s(])--([A-Za-z][\w-]*)")


@dataclass
class Wording:
    in_python: bool
    settings: Settings = field(default_factory=Settings)  # set once they have been read

    def __call__(self, message: str) -> str:
        from_file: dict[str, str] = {}

        def respelled(match: re.Match[str]) -> str:
            if not match[1]:
                return match[0]
            name = match[1].replace("-", "_")
            given = self._given(name)
            if not (given or self.in_python):
                return match[0]  # as it was typed, if it is no flag of ours
            key = (given and given.key) or name
            if given and given.file:
                from_file[f"`{key}`"] = given.file
            return f"`{key}`" if self.in_python or f"`{key}`" in from_file else flag(key)

        message = _COMMAND_OR_FLAG.sub(respelled, message)
        if self.in_python:
            message = message.replace("same command", "same call")
        if not from_file:
            return message
        source = f"{min(from_file.values())} sets {' and '.join(from_file)}"
        return f"{message} ({source}.)" if message.endswith(".") else f"{message} ({source})"

    def _given(self, name: str) -> Given | None:
        """What was typed comes before the file, which it overrides."""
        tables = [self.settings.given, *self.settings.pairs, *self.settings.suites.values()]
        found = [table[each] for table in tables for each in (name, METHOD_PREFIX + name) if each in table]
        return min(found, key=lambda given: bool(given.file), default=None)
