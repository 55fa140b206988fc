"""Chat formats: how a prompt is wrapped, and which part of the output is the answer."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from evalsuite.errors import SuiteError
from evalsuite.model import Tokenizer
from evalsuite.options import THINKING_BUDGET
from evalsuite.thoughts import after_thought, has_thinking, opens_thought

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextFormat:
    before: str = ""
    after: str = ""
    stop_token: str | None = None
    clean: Callable[[str], str] = str


def _system_line(asker: str) -> str:
    """The line that Vicuna and XGen were trained with. One changed byte would change their scores."""
    return (
        f"A chat between a curious {asker} and an artificial intelligence assistant. "
        f"The assistant gives helpful, detailed, and polite answers to the {asker}'s questions."
    )


_VICUNA = TextFormat(f"{_system_line('user')} USER: ", " ASSISTANT:")
# The formats with which LongBench's baselines were published.
_TEXT_FORMATS = {
    "none": TextFormat(),
    "llama2": TextFormat("[INST]", "[/INST]"),
    "vicuna": _VICUNA,
    "longchat": _VICUNA,
    "xgen": TextFormat(
        f"{_system_line('human')}\n\n ### Human: ",
        "\n###",
        clean=lambda text: text.strip().replace("Assistant:", ""),
    ),
    "internlm": TextFormat("<|User|>:", "<eoh>\n<|Bot|>:", "<eoa>", lambda text: text.partition("<eoa>")[0]),
    "chatglm2": TextFormat("[Round 1]\n\n问：", "\n\n答："),
}
CHAT_FORMATS = ("checkpoint", *_TEXT_FORMATS, "chatglm3")


class Chat:
    """A format bound to a tokenizer. With no name, it is the checkpoint's template if there is one.

    Some templates open a thought whether or not `thinking` is set. The model then thinks, unless it must
    answer `at_once`, in which case the prompt closes the thought.
    """

    def __init__(self, tokenizer: Tokenizer, name: str | None, thinking: bool, at_once: bool = False) -> None:
        self._tokenizer = tokenizer
        self.name = name or ("checkpoint" if tokenizer.has_chat_template else "none")
        self._format = _TEXT_FORMATS.get(self.name, TextFormat())
        if self.name == "checkpoint" and not tokenizer.has_chat_template:
            raise SuiteError("--chat-format checkpoint: this tokenizer has no chat template")
        if thinking and self.name != "checkpoint":
            raise SuiteError(
                f"--thinking needs the checkpoint's chat template, and the format is '{self.name}'"
            )
        if thinking and not (tokenizer.is_served or has_thinking(tokenizer)):
            log.warning("The chat template has no sign of thinking. Check that --thinking suits this model.")
        if self.name not in ("checkpoint", "none") and not tokenizer.has_chat_template:
            log.warning(
                "The checkpoint ships no chat template. Check that it is the chat model, not the base."
            )
        self._opened = opens_thought(tokenizer, thinking) if self.name == "checkpoint" else None
        self.thinking = thinking or (bool(self._opened) and not at_once)
        if self.thinking and not thinking:
            log.warning(
                "The chat template always opens a thought, so the model is run as under --thinking: it gets "
                "%d more tokens, and only what follows the thought is scored.",
                THINKING_BUDGET,
            )
        elif self._opened and not thinking:
            log.warning(
                "The chat template always opens a thought. For choices by likelihood and for summaries, the "
                "prompt closes it at once."
            )

    @property
    def stop_ids(self) -> set[int]:
        tokens = ["<|user|>", "<|observation|>"] if self.name == "chatglm3" else [self._format.stop_token]
        return {id for token in tokens if token and (id := self._tokenizer.token_id(token)) is not None}

    @property
    def keeps_output(self) -> bool:
        """Whether `clean` leaves every text as it is."""
        return self._format.clean is str

    def encode(self, message: str, answer_prefix: str = "") -> list[int]:
        if self.name == "checkpoint":
            closing = self._opened.closing if self._opened else ""
            # A forced start of the answer would leave no room for the thought.
            prefix = "" if self.thinking else closing + answer_prefix
            return self._tokenizer.encode_chat(message, answer_prefix=prefix, thinking=self.thinking)
        if self.name == "chatglm3":
            return self._encode_chatglm3(message, answer_prefix)
        cue = f" {answer_prefix.removeprefix(' ')}" if answer_prefix else ""
        return self._tokenizer.encode(f"{self._format.before}{message}{self._format.after}{cue}")

    def clean(self, text: str, ids: Sequence[int]) -> str:
        return self._format.clean(text)

    def after_thought(self, text: str, ids: Sequence[int]) -> str | None:
        """None if a thought was begun and not ended."""
        return after_thought(self._tokenizer, self._opened, text, ids)

    def _encode_chatglm3(self, message: str, answer_prefix: str) -> list[int]:
        """This format is made of ids: each part is encoded by itself."""
        user, assistant = map(self._tokenizer.token_id, ("<|user|>", "<|assistant|>"))
        if user is None or assistant is None:
            raise SuiteError(
                "--chat-format chatglm3 needs a tokenizer with <|user|> and <|assistant|> tokens"
            )

        def ids(text: str) -> list[int]:
            return self._tokenizer.encode(text, special_tokens=False)

        cue = ids("\n") + ids(answer_prefix) if answer_prefix else []
        return [*self._tokenizer.bos_ids, user, *ids("\n"), *ids(message), assistant, *cue]
