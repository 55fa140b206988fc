"""Suggests the name that a user mistyped. A name that merely looks alike is never suggested."""

import re
from collections.abc import Iterable

_LEAST_SHARE = 2 / 3  # of a name, for its beginning to stand for it
_SHORT_WORD = 5  # letters, below which a changed letter makes another word
_LONG_WORD = 8  # letters, from which a word may have two slips


def closest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known name, if one is near."""
    typed = _words(name)
    slips = {each: count for each in known if (count := _slips(typed, _words(each))) is not None}
    return f" Did you mean '{min(slips, key=slips.__getitem__)}'?" if slips else ""


def _words(name: str) -> list[str]:
    return re.findall(r"[^\s_-]+", name.lower().replace("0", "o"))  # as in h20, for h2o


def _slips(typed: list[str], meant: list[str]) -> int | None:
    """How many slips turn one name into the other. None if they are different names."""
    short, whole = "".join(typed), "".join(meant)
    if (count := _slips_in_word(short, whole)) is not None and (count < 2 or len(typed) == len(meant) == 1):
        return count
    # Word by word, since min-length is only two letters from max-length.
    if len(typed) == len(meant) and all(
        _slips_in_word(*pair) in (0, 1) for pair in zip(typed, meant, strict=True)
    ):
        return 2
    is_cut_short = whole.startswith(short) and len(short) >= max(4, _LEAST_SHARE * len(whole))
    lacks_a_word = any(typed == meant[:place] + meant[place + 1 :] for place in range(1, len(meant) - 1))
    return 3 if is_cut_short or lacks_a_word or sorted(typed) == sorted(meant) else None


def _slips_in_word(typed: str, meant: str) -> int | None:
    """A slip adds, drops or changes a letter, or swaps two neighbours."""
    from rapidfuzz.distance import OSA

    count, (shorter, longer) = OSA.distance(typed, meant), sorted((len(typed), len(meant)))
    begins_alike = typed[:1] == meant[:1]
    if shorter < _SHORT_WORD and sorted(typed) != sorted(meant):
        # Short words lie close together: top, tp and stop, or nope and none.
        return count if count == 1 and begins_alike and 3 <= shorter < longer else None
    return count if count <= 1 + (begins_alike and longer >= _LONG_WORD) else None
