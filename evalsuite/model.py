"""What a suite may know about a model. The engine runs the samples that a suite builds from this."""

from collections.abc import Mapping, Sequence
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
