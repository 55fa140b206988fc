"""What a suite may know about a model. The engine runs the samples that a suite builds from this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from evalsuite.samples import Question


class Tokenizer(Protocol):
    @property
    def is_served(self) -> bool:
        """Whether the model is behind a chat API, which takes only messages."""

    @property
    def bos_ids(self) -> list[int]: ...
    @property
    def eos_id(self) -> int | None: ...
    @property
    def has_chat_template(self) -> bool: ...
    @property
    def fingerprint(self) -> str: ...
    def token_id(self, token: str) -> int | None: ...
    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]: ...
    def encode_chat(self, message: str, *, answer_prefix: str = "", thinking: bool = False) -> list[int]: ...
    def encode_turns(
        self, turns: Sequence[Mapping[str, str]], *, answer_prefix: str = "", thinking: bool = False
    ) -> list[int]: ...
    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str: ...


@dataclass(frozen=True)
class KeyTokenRule:
    """What makes a token a key token of LongPPL. The defaults are its authors'."""

    evaluator: str  # a model's id or folder
    scaling: str = "native"  # the evaluator's method
    context: int = 4096  # the short context, in the evaluator's tokens
    alpha: float = 2.0  # the whole context raises the token's log-probability by more than this
    beta: float = -2.0  # and to more than this


class Model(Protocol):
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def stop_ids(self) -> frozenset[int]: ...
    @property
    def window(self) -> int: ...
    @property
    def device(self) -> str: ...
    def check(self, length: int) -> None:
        """Raises unless a sample of this many tokens fits in memory."""

    def complete(self, questions: Sequence[Question]) -> list[str]:
        """The output for each question, with no scaling beyond the checkpoint's own."""

    def key_tokens(self, windows: Sequence[Sequence[int]], rule: KeyTokenRule) -> Sequence[list[int] | None]:
        """The indices of each window's key tokens. A preview runs no evaluator, so some may be None."""
