"""The body of a request to /chat/completions, and what its response means."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.errors import InputError
from engine.model.tokenizer import Tokenizer
from engine.requests import Completion, Generate, StopReason
from evalsuite.thoughts import THINK_TAGS, after_thought

EXTRA_FIELDS = ("top_k", "repetition_penalty")  # of vLLM's API, and not of OpenAI's


class NoAnswer(InputError):
    """The server gave no answer that can be scored."""


@dataclass(frozen=True, kw_only=True)
class Reply(Completion):
    """A server's completion. `text` is the answer without any thought, and `tokens` is empty.

    Of its `usage`, only `cut_tokens` is known. The counts are the server's, and None if it gave none.
    """

    whole_output: str  # with the thought, as far as the server showed it
    unfinished_thought: bool
    prompt_tokens: int | None
    output_tokens: int | None
    model: str | None  # as the server names it, often with a date


def decoding_fields(request: Generate) -> dict[str, Any]:
    """Stop strings are not sent: a server may match them inside a thought, or leave them in the text."""
    fields: dict[str, Any] = {
        "max_completion_tokens": request.max_new_tokens,
        "temperature": request.temperature,
    }
    if request.temperature:
        # Without a top_p, a server may take one from the checkpoint's generation_config.json.
        fields |= {"top_p": request.top_p or 1.0, "seed": request.seed}
    if request.top_k:
        fields["top_k"] = request.top_k
    if request.repetition_penalty != 1:
        fields["repetition_penalty"] = request.repetition_penalty
    return fields


def parse_response(text: str) -> dict[str, Any]:
    """Raises unless it is a chat completion. The `openai` client would pass on anything with status 200."""
    try:
        response: dict[str, Any] = json.loads(text)
        if isinstance(response["choices"][0]["message"], dict):
            return response
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise NoAnswer(f"the response is not a chat completion: {text}")


def read_reply(response: Mapping[str, Any], stop_strings: Sequence[str], tokenizer: Tokenizer) -> Reply:
    choice = response["choices"][0]
    message, finish = choice["message"], choice.get("finish_reason")
    if refusal := message.get("refusal"):
        raise NoAnswer(f"the model refused: {refusal}")
    if finish not in ("stop", "length"):
        raise NoAnswer(f"the output ended with finish_reason {json.dumps(finish)}")
    content = message.get("content")
    thought = _at(message, str, "reasoning_content") or _at(message, str, "reasoning")
    # OpenAI's models show no thought, and only count its tokens.
    thought_apart = bool(
        thought or _at(response, int, "usage", "completion_tokens_details", "reasoning_tokens")
    )
    if thought_apart and finish == "length" and not content:
        answer, content = None, ""
    elif isinstance(content, str):
        answer = after_thought(tokenizer, None, content, ())
    else:
        raise NoAnswer(f"the message's content is {json.dumps(content)}")
    text = (answer or "").lstrip("\n") if thought_apart else answer or ""
    stop_reason: StopReason = "length" if finish == "length" else "stop_id"
    if stops := [text.index(stop) for stop in stop_strings if stop in text]:
        text, stop_reason = text[: min(stops)], "stop_string"
    shown_thought = f"{THINK_TAGS.start}{thought}{THINK_TAGS.end * (answer is not None)}" if thought else ""
    return Reply(
        text,
        (),
        stop_reason,
        whole_output=shown_thought + content,
        unfinished_thought=answer is None,
        prompt_tokens=_at(response, int, "usage", "prompt_tokens"),
        output_tokens=_at(response, int, "usage", "completion_tokens"),
        model=_at(response, str, "model"),
    )


def _at(value: Any, kind: type, *path: str) -> Any:
    """An optional field of a response. None unless it is there, and of that type."""
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value if isinstance(value, kind) else None
