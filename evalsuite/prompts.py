"""From a template and a row to the final ids: filled, cut in the middle, then wrapped."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from string import Formatter

from evalsuite.boundary import context_len, question_start_in_cut
from evalsuite.chat import Chat
from evalsuite.errors import SuiteError
from evalsuite.model import Model, Tokenizer
from evalsuite.options import THINKING_BUDGET, Options
from evalsuite.samples import Choice, Decoding, Question, Record, StopRule, text_hash
from evalsuite.word_cache import after_a_word


@dataclass(frozen=True)
class Prompt:
    """A sample's text, with its context kept apart so that `--context` can replace it."""

    record: Record
    context: str
    around: tuple[str, ...]  # the context goes between these; with just one, it has no place
    query: str = ""  # what to retrieve by, if not all that follows the context
    answer_prefix: str = ""
    asks_first: bool = False  # the question stands before the context

    @property
    def text(self) -> str:
        return self.context.join(self.around)

    @property
    def question(self) -> str:
        """The end of the text, which can be hidden while the rest is compressed. It may be empty."""
        return "" if self.asks_first or len(self.around) < 2 else self.around[-1]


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
        last = max((n for n, name in enumerate(self.fields) if name.lower() == "context"), default=0)
        before = {name for name in self.fields[:last] if name.lower() != "context"}
        self._asks_first = bool(before) and before >= set(self.fields[last + 1 :])

    def prompt(self, record: Record, field: Callable[[str], str]) -> Prompt:
        """`field` gives the text of each placeholder."""
        around, values = [""], {name: field(name) for name in self.fields}
        context = ""
        for literal, name in self._parts:
            around[-1] += literal
            if name and name.lower() == "context":
                context = values.pop(name, context)
                around.append("")
            elif name:
                around[-1] += values[name]
        if len(around) > 1:
            record = replace(record, document=text_hash(context))
        return Prompt(record, context, tuple(around), " ".join(values.values()), asks_first=self._asks_first)


def _ids_to_cut(tokenizer: Tokenizer, text: str) -> list[int]:
    """The benchmarks count BOS, which decoding drops again.

    ChatGLM3's "[gMASK]sop" would stay in the text, so LongBench leaves it out of the count.
    """
    return tokenizer.encode(text, special_tokens=not tokenizer.decode(tokenizer.bos_ids))


def cut_middle(tokenizer: Tokenizer, text: str, limit: int | None) -> tuple[str, int]:
    """As LongBench cuts: each end is decoded by itself. Also returns the number of tokens dropped."""
    if limit is None or len(ids := _ids_to_cut(tokenizer, text)) <= limit:
        return text, 0
    half = limit // 2
    return tokenizer.decode(ids[:half]) + tokenizer.decode(ids[-half:]), len(ids) - 2 * half


def cut_and_join(tokenizer: Tokenizer, text: str, limit: int | None) -> tuple[str, int]:
    """As the later benchmarks cut: the two ends' ids are decoded together."""
    if limit is None or len(ids := _ids_to_cut(tokenizer, text)) <= limit:
        return text, 0
    return tokenizer.decode(ids[: limit // 2] + ids[limit // 2 - limit :]), len(ids) - limit


class Prompter:
    """Makes questions for one model under the user's options. A suite may give two defaults, and its cut.

    `at_once` is for outputs that are used whole, and so must hold no thought.
    """

    def __init__(
        self,
        model: Model,
        options: Options,
        chat_format: str | None = None,
        max_length: int | None = None,
        cut: Callable[[Tokenizer, str, int | None], tuple[str, int]] = cut_middle,
        at_once: bool = False,
    ) -> None:
        self._cut = cut
        self._tokenizer = model.tokenizer
        self._options = options
        at_once = at_once or options.mode == "likelihood"
        self._is_served = model.tokenizer.is_served  # its server then wraps every prompt, whatever the suite
        chat_format = None if self._is_served else chat_format
        self.chat = Chat(model.tokenizer, options.chat_format or chat_format, bool(options.thinking), at_once)
        self._thinking = (options.thinking or THINKING_BUDGET) if self.chat.thinking else None
        self._stop_ids = tuple(sorted(model.stop_ids | self.chat.stop_ids))
        self._max_length = options.max_length or max_length

    @property
    def protocol(self) -> dict[str, object]:
        return {
            "chat_format": "server" if self._is_served else self.chat.name,
            "mode": self._options.mode,
            "thinking": self._thinking,
            "max_length": self._max_length,
            "max_new_tokens": self._options.max_new_tokens,
            "full_outputs": self._options.full_outputs,
            "stop": self._options.stop,
            "repetition_penalty": self._options.repetition_penalty,
        }

    def _budget(self, official: int, wrapped: bool) -> int:
        return (self._options.max_new_tokens or official) + ((self._thinking or 0) if wrapped else 0)

    def question(
        self,
        record: Record,
        text: str,
        budget: int,
        *,
        question: str = "",
        wrapped: bool = True,
        answer_prefix: str = "",
        stop_when: StopRule | None = None,
    ) -> Question:
        """`question` is the end of `text`, after its context."""
        wrapped = wrapped or self._is_served
        record, ids, boundary = self._encode(record, text, question, wrapped, answer_prefix)
        return self.ask(record, ids, budget, context_len=boundary, wrapped=wrapped, stop_when=stop_when)

    def choice(
        self, record: Record, text: str, endings: Mapping[str, str], *, question: str, answer_prefix: str = ""
    ) -> Choice:
        """`endings` maps each possible output to the words that would follow the prompt."""
        record, ids, boundary = self._encode(record, text, question, True, answer_prefix)
        encode: Callable[[str], list[int]] = partial(self._tokenizer.encode, special_tokens=False)
        if not self._tokenizer.decode(ids[-2:], special_tokens=True)[-1:].isspace():
            encode = after_a_word(encode)
        continuations = {output: encode(words) for output, words in endings.items()}
        return Choice(replace(record, prompt_tokens=len(ids)), array("i", ids), continuations, boundary)

    def _encode(
        self, record: Record, text: str, question: str, wrapped: bool, answer_prefix: str
    ) -> tuple[Record, list[int], int | None]:
        """The record, the final ids, and how many of them lie before the question."""

        def encode(message: str) -> list[int]:
            return self.chat.encode(message, answer_prefix) if wrapped else self._tokenizer.encode(message)

        context = text[: max(len(text) - len(question), 0)]
        text, dropped = self._cut(self._tokenizer, text, self._max_length)
        if dropped:
            context = text[: question_start_in_cut(self._tokenizer, text, context, question)]
        if not (ids := encode(text)):
            raise SuiteError(f"the prompt of {record.task} sample {record.id} is empty")
        return (
            replace(record, cut_tokens=dropped),
            ids,
            context_len(ids, encode, context, text[len(context) :]),
        )

    def ask(
        self,
        record: Record,
        ids: Sequence[int],
        budget: int,
        *,
        context_len: int | None,
        wrapped: bool = True,
        stop_when: StopRule | None = None,
    ) -> Question:
        """A question whose ids are final."""
        thinks = self.chat.thinking and wrapped
        # A rule speaks of the text that is scored, so it is of no use on a text that is rewritten first.
        stops_early = not (self._options.full_outputs or thinks) and self.chat.keeps_output
        return Question(
            replace(record, prompt_tokens=len(ids)),
            array("i", ids),  # a list takes ten times the memory
            Decoding(
                self._budget(budget, wrapped),
                self._stop_ids,
                stop_strings=tuple(self._options.stop or ()),
                repetition_penalty=self._options.repetition_penalty or 1.0,
                stop_when=stop_when if stops_early else None,
            ),
            self.chat.after_thought if thinks else self.chat.clean,
            context_len=context_len,
        )
