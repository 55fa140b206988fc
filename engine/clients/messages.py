"""A served model's tokenizer. It turns chat messages into ids, from which they can be read back exactly.

Suites and prompt methods count, cut, hash and cache ids, while a server takes messages and applies its own
chat template. So a served model's prompt is the ids of its messages' text, with a few ids of our own.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby

from engine.errors import InputError
from engine.model.tokenizer import Tokenizer
from evalsuite.samples import text_hash

# Our own ids, which lie past any vocabulary.
_PADDING = 1 << 30  # stands for one token of the server's chat template
_END_OF_TURN = {role: _PADDING + n for n, role in enumerate(("system", "user", "assistant", "developer"), 1)}
_CHARACTER = _PADDING + 256  # plus a code point, for a character that the tokenizer would change or drop
_ROLES = {id: role for role, id in _END_OF_TURN.items()}


class MessageTokenizer(Tokenizer):
    is_served = True

    @cached_property
    def fingerprint(self) -> str:
        return text_hash(f"messages of {super().fingerprint}")

    @property
    def has_chat_template(self) -> bool:
        """The server has one."""
        return True

    def encode_turns(
        self, turns: Sequence[Mapping[str, str]], *, answer_prefix: str = "", thinking: bool = False
    ) -> list[int]:
        """The API cannot begin the model's answer for it, so `answer_prefix` ends the last message."""
        ids = [_PADDING] * self._padding([turn["role"] for turn in turns])
        for number, turn in enumerate(turns, 1):
            if turn["role"] not in _END_OF_TURN:
                raise InputError(f"a server takes the roles {', '.join(_END_OF_TURN)}, not '{turn['role']}'")
            cue = f"\n{answer_prefix.strip()}" if answer_prefix.strip() and number == len(turns) else ""
            # The role comes last, so that the question is still the user's after a cut through several turns.
            ids += [*self._exact_ids(turn["content"] + cue), _END_OF_TURN[turn["role"]]]
        return ids

    def messages(self, ids: Sequence[int]) -> list[dict[str, str]]:
        """The turns that `encode_turns` was given."""
        turns, text = [], ""
        for is_ours, run in groupby(ids, _PADDING.__le__):
            if not is_ours:
                text += super().decode(list(run), special_tokens=True)
                continue
            for id in run:
                if id in _ROLES:
                    turns.append({"role": _ROLES[id], "content": text})
                    text = ""
                elif id >= _CHARACTER:
                    text += chr(id - _CHARACTER)
        if text or not turns:
            raise InputError("a served model takes chat messages, and this prompt is plain text")
        return turns

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        """A whole prompt comes out as its messages, each under its role."""
        if ids and ids[-1] in _ROLES:
            return "\n".join(f"[{turn['role']}]\n{turn['content']}" for turn in self.messages(ids))
        return super().decode([id for id in ids if id < _PADDING], special_tokens=special_tokens)

    def _exact_ids(self, text: str) -> list[int]:
        """Some tokenizers normalise Unicode or drop characters. The server is to get the text as it is."""
        ids = self.encode(text, special_tokens=False)
        if not text or (decoded := super().decode(ids, special_tokens=True)) == text:
            return ids
        # At the first difference, but not before the middle, so that many differences stay cheap.
        last = len(text) - 1
        differing = (n for n, (ours, theirs) in enumerate(zip(text, decoded, strict=False)) if ours != theirs)
        at = max(next(differing, min(len(decoded), last)), len(text) // 2)
        return [*self._exact_ids(text[:at]), _CHARACTER + ord(text[at]), *self._exact_ids(text[at + 1 :])]

    def _padding(self, roles: Sequence[str]) -> int:
        """Room for the tokenizer's own chat template, so that a prompt made to fill the window fits in it."""
        with suppress(InputError):  # it has no template, or one that refuses these roles
            if super().has_chat_template:
                framed = super().encode_turns([{"role": role, "content": "?"} for role in roles])
                return len(framed) - len(roles) * (len(self.encode("?", special_tokens=False)) + 1)
        return 0
