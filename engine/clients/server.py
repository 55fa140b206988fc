"""A server's address and its key, which no message, log or file may hold."""

import os
import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote, urlsplit

from engine.errors import InputError

KEY_VARIABLE = "OPENAI_API_KEY"
DEFAULT_CONCURRENCY = 8
_TELLING = 8  # characters. A shorter key is a placeholder, such as vLLM's EMPTY, and may be part of any text
_HIDDEN = "[key]"


@dataclass(frozen=True)
class Server:
    url: str
    key_variable: str
    key: str = field(repr=False)  # empty if there is none

    @classmethod
    def at(cls, url: str, key_variable: str | None = None) -> Self:
        """No refusal repeats an argument, since a user may have put the key in either."""
        key = os.environ.get(key_variable or KEY_VARIABLE, "").strip()
        if key_variable and not (key or re.fullmatch(r"[A-Z_][A-Z0-9_]*", key_variable)):
            raise InputError("--api-key-env takes the name of an environment variable, and that one is unset")
        key_variable = key_variable or KEY_VARIABLE
        if not re.fullmatch(r"[!-~]*", key):
            raise InputError(f"the key in {key_variable} has a space, a line end or a non-ASCII character")
        if not _is_address(url):
            raise InputError("--endpoint must be the API's base URL, such as http://localhost:8000/v1")
        has_key = len(key) >= _TELLING and key in unquote(url)
        if has_key or "@" in urlsplit(url).netloc or "?" in url or "#" in url:
            raise InputError(
                "--endpoint is stored with the run, so it may hold no key, password or query. "
                f"The key is read from {key_variable}"
            )
        return cls(url.rstrip("/"), key_variable, key)

    def key_to_send(self) -> str:
        """Only now is a key needed: a preview, or a reader of the run's folder, may have none."""
        if not self.key and self.key_variable != KEY_VARIABLE:
            raise InputError(f"{self.key_variable}, which --api-key-env names, is not set")
        return self.key or "none"  # many local servers want no key, but the client insists on one

    def without_key(self, output: str) -> str:
        return output.replace(self.key, _HIDDEN) if len(self.key) >= _TELLING else output

    def without_parts_of_key(self, error: str) -> str:
        """A server's complaint may quote the key cut short, masked or escaped, so whole words are hidden."""
        key = self.key
        parts = {key[start : start + _TELLING] for start in range(len(key) - _TELLING + 1)}

        def shown(word: re.Match[str]) -> str:
            is_key = word[0].strip(".:") == key or "***" in word[0] or any(part in word[0] for part in parts)
            return _HIDDEN if is_key else word[0]

        return re.sub(r"""[^\s"',]+""", shown, error) if key else error


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return is_whole and url.isprintable() and " " not in url
