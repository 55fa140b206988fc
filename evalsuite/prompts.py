"""From a template and a row to the final ids: filled, cut in the middle, then wrapped."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from string import Formatter

from evalsuite.chat import Chat
from evalsuite.data.rows import Row
from evalsuite.errors import SuiteError
from evalsuite.model import Model, Tokenizer
from evalsuite.options import Options
from evalsuite.samples import Decoding, Question, Record


class Template:
    """Text with {field} placeholders. Double a brace to keep it."""

    def __init__(self, text: str, origin: str) -> None:
        self.text = text
        try:
            parts = list(Formatter().parse(text))
        except ValueError as error:
            raise SuiteError(f"{origin}: {error}; double a brace to keep it") from error
        if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
            raise SuiteError(f"{origin}: braces should hold only a field's name; double a brace to keep it")
        self._parts = [(literal, name) for literal, name, _, _ in parts]
        self.fields = [name for _, name in self._parts if name]
        if not self.fields:
            raise SuiteError(f"{origin}: it has no {{field}}, so every prompt would be the same")

    def fill(self, row: Row) -> str:
        return "".join(literal + (row.text(name) if name else "") for literal, name in self._parts)


def cut_middle(tokenizer: Tokenizer, text: str, limit: int | None) -> tuple[str, int]:
    """As LongBench cuts: each end is decoded by itself. Also returns the number of tokens dropped."""
    if limit is None or len(ids := tokenizer.encode(text)) <= limit:
        return text, 0
    half = limit // 2
    return tokenizer.decode(ids[:half]) + tokenizer.decode(ids[-half:]), len(ids) - 2 * half


class Prompter:
    """Makes questions for one model under the user's options. A suite may give two defaults."""

    def __init__(
        self, model: Model, options: Options, chat_format: str | None = None, max_length: int | None = None
    ) -> None:
        self._tokenizer = model.tokenizer
        self._options = options
        self.chat = Chat(model.tokenizer, options.chat_format or chat_format, bool(options.thinking))
        self._stop_ids = tuple(sorted(model.stop_ids | self.chat.stop_ids))
        self._max_length = options.max_length or max_length

    @property
    def protocol(self) -> dict[str, object]:
        return {
            "chat_format": self.chat.name,
            "thinking": self._options.thinking,
            "max_length": self._max_length,
            "max_new_tokens": self._options.max_new_tokens,
            "stop": self._options.stop,
            "repetition_penalty": self._options.repetition_penalty,
        }

    def _budget(self, own: int, wrapped: bool) -> int:
        return (self._options.max_new_tokens or own) + ((self._options.thinking or 0) if wrapped else 0)

    def question(
        self, record: Record, text: str, budget: int, *, wrapped: bool = True, answer_prefix: str = ""
    ) -> Question:
        text, dropped = cut_middle(self._tokenizer, text, self._max_length)
        ids = self.chat.encode(text, answer_prefix) if wrapped else self._tokenizer.encode(text)
        if not ids:
            raise SuiteError(f"the prompt of {record.task} sample {record.id} is empty")
        tokens: Sequence[int] = array("i", ids)  # a list takes ten times the memory
        return Question(
            replace(record, prompt_tokens=len(ids), cut_tokens=dropped),
            tokens,
            Decoding(
                self._budget(budget, wrapped),
                self._stop_ids,
                stop_strings=tuple(self._options.stop or ()),
                repetition_penalty=self._options.repetition_penalty or 1.0,
            ),
            partial(self.chat.after_thought, tokens) if self.chat.thinking and wrapped else self.chat.clean,
        )
