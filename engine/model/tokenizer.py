"""Text to ids and back, with the checkpoint's chat template. transformers does the work."""

import hashlib
import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from engine.errors import InputError
from engine.model.hub import fetch, read_json

# Some templates print today's date, which would change scores from one day to the next.
_TEMPLATE_DATE = datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_LONGEST_RUN = 16  # tokens that each end inside a character. Past that, the text itself holds U+FFFD


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def _is_message(turn: object) -> bool:
    return isinstance(turn, Mapping) and all(isinstance(turn.get(key), str) for key in ("role", "content"))


class Tokenizer:
    is_served = False  # whether its model is behind a chat API, which applies a template of its own

    def __init__(self, folder: Path, name: str, trust_remote_code: bool = False) -> None:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        self.folder = folder
        path = folder / "tokenizer_config.json"
        settings = read_json(path) if path.is_file() else {}
        classes = settings.get("auto_map") or {}
        classes = classes.get("AutoTokenizer", []) if isinstance(classes, dict) else classes
        custom_class = next(filter(None, classes), None) if isinstance(classes, list) else None
        self._custom_files: list[Path] = []
        defaults: dict[str, Any] = {}
        try:
            if custom_class and trust_remote_code:
                loader = self._remote_class(custom_class, folder, name)
            # A model's tokenizer class may rebuild the pipeline, and give other ids than its file does.
            elif (folder / "tokenizer.json").is_file():
                loader = PreTrainedTokenizerFast
            elif custom_class:
                raise InputError(
                    f"the tokenizer of {name} is code of its own ({custom_class}). Read that code and pass "
                    "--trust-remote-code, or name another source with --tokenizer"
                )
            elif (folder / "tokenizer.model").is_file():
                # transformers 5 has dropped the default under which these checkpoints were made.
                loader = PreTrainedTokenizerFast
                defaults = {"add_bos_token": settings.get("add_bos_token", True)}
            elif has_tokenizer(folder):
                loader = AutoTokenizer
            else:
                raise InputError(f"{name} has no tokenizer files; name another source with --tokenizer")
            self._tokenizer = loader.from_pretrained(folder, trust_remote_code=False, **defaults)
            if self._custom_files:  # code written for an older transformers may fail only when it is used
                self.decode(self.encode("a"))
        except InputError:
            raise
        except Exception as error:  # the tokenizers library raises the bare class
            raise InputError(f"cannot load the tokenizer of {name}: {error}") from error

    def _remote_class(self, reference: str, folder: Path, name: str) -> Any:
        """Not through AutoTokenizer, which would run the model's config code too."""
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        fetch(name, folder, ["tokeniz*.py"])
        self._custom_files = sorted(folder.glob("tokeniz*"))
        return get_class_from_dynamic_module(reference, folder)

    @cached_property
    def fingerprint(self) -> str:
        """A short hash of all that turns text into ids."""
        code = [file.read_bytes() for file in self._custom_files]
        parts = (
            code or self._tokenizer.backend_tokenizer.to_str(),
            self._tokenizer.chat_template,
            self.eos_id,
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    @property
    def eos_id(self) -> int | None:
        id: int | None = self._tokenizer.eos_token_id
        return id

    @property
    def bos_id(self) -> int | None:
        """The token of that name, whether or not the tokenizer adds it."""
        id: int | None = self._tokenizer.bos_token_id
        return id

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @cached_property
    def bos_ids(self) -> list[int]:
        """What the tokenizer really puts before a text. Its add_bos_token attribute can be wrong."""
        framed, bare = (self._encode("a", add_special_tokens) for add_special_tokens in (True, False))
        return list(takewhile(lambda id: id not in bare, framed))

    @cached_property
    def turn_end_ids(self) -> set[int]:
        """The tokenizer's EOS, and the special token with which the chat template closes an answer."""
        ids = [] if self.eos_id is None else [self.eos_id]
        turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "ANSWER"}]
        # A template that fails here fails again, with a message, if it is ever used.
        with suppress(InputError):
            if self.has_chat_template:
                closing = self.render(turns, add_generation_prompt=False).rpartition("ANSWER")[2]
                ids += [id for id in self.encode(closing, special_tokens=False) if self.is_special(id)][:1]
        return set(ids)

    def token_id(self, token: str) -> int | None:
        """The id of a text that is a single token."""
        id: int | None = self._tokenizer.convert_tokens_to_ids(token)
        return id if id is not None and self._tokenizer.convert_ids_to_tokens(id) == token else None

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """With `special_tokens`, `bos_ids` come first. Nothing is put last, even under add_eos_token.

        A model that reads EOS starts a new document, and so would not continue the prompt.
        """
        ids = self._encode(text, add_special_tokens=False)
        return self.bos_ids + ids if special_tokens else ids

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Making a mask calls _pad, with an argument that ChatGLM's tokenizers do not take.
        ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, verbose=False, return_attention_mask=False
        )
        return ids

    def encode_chat(
        self, message: str | Sequence[Mapping[str, str]], *, answer_prefix: str = "", thinking: bool = False
    ) -> list[int]:
        """One user turn, or a list of messages with a role and a content each. Then the answer's start."""
        turns = [{"role": "user", "content": message}] if isinstance(message, str) else message
        if not (isinstance(turns, Sequence) and turns and all(map(_is_message, turns))):
            raise InputError(
                "encode_chat takes a text, or a list such as [{'role': 'user', 'content': 'Hi'}], not "
                f"{reprlib.repr(message)}"
            )
        return self.encode_turns(turns, answer_prefix=answer_prefix, thinking=thinking)

    def encode_turns(
        self, turns: Sequence[Mapping[str, str]], *, answer_prefix: str = "", thinking: bool = False
    ) -> list[int]:
        """BOS comes once, whether the template has it or not."""
        text = self.render(turns, add_generation_prompt=True, thinking=thinking)
        ids = self.encode(text + answer_prefix, special_tokens=False)
        return ids if ids[: len(self.bos_ids)] == self.bos_ids else self.bos_ids + ids

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens=not special_tokens)
        return text

    def encode_with_spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """As `encode`, with each token's first character and the one after its last. BOS has none."""
        self._require_spans()
        found = self._tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=True)
        spans = [(0, 0)] * len(self.bos_ids)
        for start, end in found["offset_mapping"]:
            # Some tokenizers leave a token's leading space out of its span.
            spans.append((min(start, spans[-1][1] if spans else 0), end))
        return self.bos_ids + found["input_ids"], spans

    def decode_with_spans(self, ids: Sequence[int]) -> tuple[str, list[tuple[int, int]]]:
        """The text, and each token's span in it. Tokens that share a character all have that in theirs."""
        self._require_spans()
        decode = partial(self._tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
        pieces, spans = [], list[tuple[int, int]]()
        before = start = length = 0
        for end in range(1, len(ids) + 1):
            # After the tokens before them, since a decoder may strip a text's first space.
            piece = decode(list(ids[before:end]))[len(decode(list(ids[before:start]))) :]
            if piece.endswith("\ufffd") and end - start < _LONGEST_RUN and end < len(ids):
                continue  # the character goes on in the next token
            pieces.append(piece)
            first, length = length, length + len(piece)
            spans += [(first, length), *[(max(length - 1, first), length)] * (end - start - 1)]
            before, start = start, end
        return "".join(pieces), spans

    def _require_spans(self) -> None:
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise InputError(
                f"the tokenizer in {self.folder} cannot tell which characters a token stands for"
            )

    def is_special(self, id: int) -> bool:
        token = self._tokenizer.added_tokens_decoder.get(id)
        return token is not None and bool(token.special)

    @cached_property
    def chat_template(self) -> str:
        """transformers lets no function into a template, so the date is written into its text."""
        if not self.has_chat_template:
            raise InputError("this tokenizer has no chat template")
        template = self._tokenizer.get_chat_template()
        return _TODAY.sub(lambda call: json.dumps(_TEMPLATE_DATE.strftime(call[2])), template)

    def render(self, turns: Sequence[Mapping[str, str]], *, thinking: bool = False, **ending: bool) -> str:
        """`ending` is transformers' add_generation_prompt or continue_final_message."""
        try:
            text: str = self._tokenizer.apply_chat_template(
                [dict(turn) for turn in turns],
                tokenize=False,
                enable_thinking=thinking,
                chat_template=self.chat_template,
                **ending,
            )
        except TemplateError as error:
            raise InputError(f"the chat template failed ({error}); name another --chat-format") from error
        return text
