"""The ways in which models mark a thought, and the answer that follows one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from evalsuite.model import Tokenizer


@dataclass(frozen=True)
class Marks:
    start: str
    end: str
    closing: str  # ends at once a thought that the prompt has opened


# The closing is as Qwen3's template ends the empty thought that switches thinking off.
THINK_TAGS = Marks("<think>", "</think>", "\n</think>\n\n")
_GEMMA4 = Marks("<|channel>", "<channel|>", "<channel|>")
_MISTRAL = Marks("[THINK]", "[/THINK]", "[/THINK]")
_PAIRED = (THINK_TAGS, _GEMMA4, _MISTRAL)
# gpt-oss's format. Its turn is several messages, each in a channel, and only `final` holds the answer.
HARMONY = Marks("<|start|>assistant", "<|channel|>final", "<|channel|>final<|message|>")
_FINAL_MESSAGE = re.compile(r"<\|channel\|>final.*?<\|message\|>(.*?)(?:<\|(?:end|return|call)\|>|\Z)", re.S)


def opens_thought(tokenizer: Tokenizer, thinking: bool = False) -> Marks | None:
    """The marks of the thought that the chat template begins after the user's message, and leaves open."""
    prompt = tokenizer.decode(tokenizer.encode_chat("QUESTION", thinking=thinking), special_tokens=True)
    ending = prompt.rpartition("QUESTION")[2]
    return next((each for each in (*_PAIRED, HARMONY) if each.start in ending.rpartition(each.end)[2]), None)


def has_thinking(tokenizer: Tokenizer) -> bool:
    """The template has a switch for it, speaks of a thought, or opens one."""
    on, off = (tokenizer.encode_chat("?", thinking=thinking) for thinking in (True, False))
    prompt = tokenizer.decode(on, special_tokens=True)
    return on != off or any(each.start in prompt for each in (*_PAIRED, HARMONY))


def after_thought(tokenizer: Tokenizer, opened: Marks | None, text: str, ids: Sequence[int]) -> str | None:
    """The answer in an output. None if a thought was begun, there or in the prompt, and not ended."""
    # The marks may be special tokens, which `text` lacks.
    marked = tokenizer.decode(ids, special_tokens=True)
    if opened is HARMONY:
        final = _FINAL_MESSAGE.search(marked)
        return final[1] if final else None
    for marks in _PAIRED:
        end_id = tokenizer.token_id(marks.end)
        if end_id is not None and end_id in ids:
            return tokenizer.decode(ids[ids.index(end_id) + 1 :]).lstrip("\n")
        if marks.end in text:
            return text.partition(marks.end)[2].lstrip("\n")
    return None if opened or any(marks.start in marked + text for marks in _PAIRED) else text
