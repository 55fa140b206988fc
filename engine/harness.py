"""The engine as the model `longscore` of lm-evaluation-harness.

Importing this module registers it. `python -m engine.harness` is the harness's own command line.
"""

import inspect
import logging
import math
import sys
from collections.abc import Sequence
from functools import cached_property
from itertools import islice, takewhile
from typing import Any, Self

from engine.api import Engine
from engine.errors import InputError, NumericalError, ProcessLost, unknown_name
from engine.methods.facets import EVICTION, SELECTION
from engine.methods.spec import Chain
from engine.model.tokenizer import Tokenizer
from engine.model_info import ModelInfo
from engine.requests import Completion, Generate, InputLengthScore, LogProbs, Score, spec_of
from evalsuite.terminal import BAD_INPUT, run_command
from evalsuite.thoughts import opens_thought

try:
    # The harness lists its own models only if it finds none registered, so they must come first.
    import lm_eval.models  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("Install lm-evaluation-harness with `pip install lm-eval`.")
    if __name__ != "__main__":
        raise
    print(f"error: {error}.", *error.__notes__, file=sys.stderr)
    sys.exit(BAD_INPUT)

from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

__all__ = ["LongscoreLM"]

log = logging.getLogger("engine.harness")  # not __name__, which is __main__ on the command line

_MAX_GEN_TOKS = 256  # the harness's default
_OF_THE_ENGINE = [name for name in inspect.signature(Engine).parameters if name != "model"]
_OF_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p")  # of no effect on greedy decoding
_Pair = tuple[list[int], list[int]]  # a context and its continuation


@register_model("longscore")
class LongscoreLM(TemplateLM):  # type: ignore[misc]
    """Takes `Engine`'s keywords too. A prompt is cut, from its start, only if `max_length` is given."""

    def __init__(
        self,
        pretrained: str,
        scaling: str | None = "native",
        max_length: int | None = None,
        *,
        method: str | None = "native",
        **settings: Any,
    ) -> None:
        super().__init__()
        for key in settings.keys() - {*_OF_THE_ENGINE, "batch_size", "max_batch_size"}:
            unknown = unknown_name(
                "model argument", key, ["pretrained", "scaling", "method", "max_length", *_OF_THE_ENGINE]
            )
            raise InputError(f"{unknown}. If it is part of the scaling, write that spec's commas as ';'")
        if max_length is not None and (type(max_length) is not int or max_length < 2):
            raise InputError(f"max_length must be a whole number of tokens, at least 2, not {max_length!r}")
        # The harness splits its model arguments at commas, and reads the word none as None.
        scaling, method = ("none" if each is None else each.replace(";", ",") for each in (scaling, method))
        self._scaling = spec_of(scaling, None if method == "native" else method)
        self._cut = max_length
        # The batch sizes are left out: the engine fills its steps by tokens.
        self._engine = Engine(pretrained, **{key: settings[key] for key in _OF_THE_ENGINE if key in settings})
        self._chain = self._engine.describe(self._scaling)
        self._device = self._engine.device
        chain = Chain.parse(self._scaling)
        self._needs_boundary = chain.needs_boundary
        self._spares_first_token = chain.needs_boundary and not (
            chain.of_facet(SELECTION)
            and ModelInfo.of(settings | {"model": pretrained}).has_sparse_prefill(chain)
        )
        if any(map(chain.of_facet, (EVICTION, SELECTION))) and not chain.sees_question:
            log.warning(
                "The harness does not say where a question begins, so %s takes the whole prompt as its "
                "context, as under question=seen.",
                chain,
            )

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> Self:
        flags = {key: value for key, value in (additional_config or {}).items() if value is not None}
        if flags.get("device") == "cuda:0":  # the command line's default, GPU or no GPU
            flags["device"] = "auto"
        if "pretrained" not in arg_dict:
            raise InputError("name the checkpoint with --model_args pretrained=ID_OR_DIR")
        return cls(**(flags | arg_dict))

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: dict[str, Any] | None = None) -> Self:
        return cls.create_from_arg_obj(utils.simple_parse_args_string(arg_string), additional_config)

    def get_model_info(self) -> dict[str, Any]:
        """Goes into the harness's results."""
        engine = self._engine
        return {
            "model_scaling": self._chain,
            "model_fingerprint": engine.fingerprint,
            "model_dtype": engine.dtype,
            "model_quantization": engine.quantization,
            "model_backend": engine.backend,
        }

    @property
    def max_length(self) -> int:
        """Also the size of a rolling window."""
        reach = self._engine.reach(self._scaling)
        return self._cut or (int(reach) if reach and math.isfinite(reach) else self._engine.window)

    @property
    def eot_token_id(self) -> int:
        if (id := self._engine.tokenizer.eos_id) is None:
            raise InputError("the tokenizer has no EOS token, which this task needs")
        return id

    @property
    def prefix_token_id(self) -> int:
        bos = self._engine.tokenizer.bos_id
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        return self._engine.tokenizer.fingerprint

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer = self._engine.tokenizer
        if add_special_tokens is None:  # a rendered chat may have its BOS already
            bos = tokenizer.decode(tokenizer.bos_ids, special_tokens=True)
            add_special_tokens = not (bos and string.startswith(bos))
        return tokenizer.encode(string, special_tokens=add_special_tokens)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise InputError(f"only the default chat template can be applied, not '{chat_template}'")
        return self._engine.tokenizer.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self._chat_tokenizer.render(
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    @cached_property
    def _chat_tokenizer(self) -> Tokenizer:
        """The tokenizer. Its first use for a chat warns of a template that does not suit the harness."""
        if opens_thought(self._engine.tokenizer):
            log.warning(
                "The chat template always opens a thought, which a task scores unless it filters that out."
            )
        return self._engine.tokenizer

    def _encode_pair(self, context: str, continuation: str) -> _Pair:
        """Splits the ids of the whole text. A token that spans the join goes to the continuation.

        The harness splits at the context's number of tokens, which loses the rest of such a token.
        """
        whole = self.tok_encode(context + continuation)
        # As in the harness, white space at the context's end belongs to the continuation.
        pairs = zip(whole, self.tok_encode(context.rstrip()), strict=False)
        split = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if split == len(whole):
            raise InputError(f"the continuation of {context[-60:]!r} is empty; mend that row of the task")
        return whole[:split] or [self.prefix_token_id], whole[split:]

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        # As in the harness, the last token is not fed to the model, and so is not counted.
        pairs = [(self._fitted(context, len(rest) - 1), rest) for _, context, rest in requests]
        if self._spares_first_token and (single := sum(len(rest) == 1 for _, rest in pairs)):
            log.warning(
                "%d of %d continuations are one token, which is predicted from the whole cache. So "
                "eviction, codecs and selection while decoding change nothing for them.",
                *(single, len(pairs)),
            )
        scores = [
            InputLengthScore(context + rest, context_len=len(context), scaling=self._scaling, top_log_probs=1)
            for context, rest in pairs
        ]
        answers = [
            (each.total, [id for [id] in each.top_log_probs] == rest)
            for each, (_, rest) in zip(self._run(scores, disable_tqdm), pairs, strict=True)
        ]
        for (texts, _, _), answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, answer)
        return answers

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        if self._needs_boundary:
            raise InputError(
                f"{self._scaling} can score only tokens after a context, and a rolling perplexity scores "
                "whole windows. Use `longscore eval --suite perplexity --last-tokens N`"
            )
        windows = [self._windows(request.args[0]) for request in requests]
        # With no context_len, a method that depends on the length sees the whole window, as in perplexity.
        scores = [
            InputLengthScore(context + rest, last=len(rest), scaling=self._scaling)
            for parts in windows
            for context, rest in parts
        ]
        results = iter(self._run(scores, disable_tqdm))
        totals = [math.fsum(each.total for each in islice(results, len(parts))) for parts in windows]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        completions = self._run([self._generation(*request.args) for request in requests], disable_tqdm)
        for request, completion in zip(requests, completions, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, completion.text)
        return [completion.text for completion in completions]

    def _windows(self, text: str) -> list[_Pair]:
        windows = utils.get_rolling_token_windows(
            self.tok_encode(text), self.prefix_token_id, self.max_length, 1
        )
        return [utils.make_disjoint_window(window) for window in windows]

    def _generation(self, prompt: str, gen_kwargs: dict[str, Any]) -> Generate:
        settings = normalize_gen_kwargs(gen_kwargs, _MAX_GEN_TOKS)
        tokenizer = self._engine.tokenizer
        if settings["do_sample"] or settings.pop("num_beams", 1) != 1:
            raise InputError(
                "under the harness, longscore decodes greedily; pass --gen_kwargs do_sample=False num_beams=1"
            )
        budget = settings.pop("max_gen_toks")
        stops = [stop for stop in settings.pop("until") if stop]
        taken = {
            key: settings.pop(key) for key in ("min_new_tokens", "repetition_penalty") if key in settings
        }
        if unknown := sorted(settings.keys() - _OF_SAMPLING):
            raise InputError(f"the generation settings {', '.join(unknown)} are not implemented")
        # A special token never shows in the text, so it has to stop by its id.
        special = {id for id in map(tokenizer.token_id, stops) if id is not None and tokenizer.is_special(id)}
        return Generate(
            self._fitted(self.tok_encode(prompt) or [self.prefix_token_id], budget),
            max_new_tokens=budget,
            scaling=self._scaling,
            stop_ids=self._engine.stop_ids | special,
            stop_strings=stops,
            **taken,
        )

    def _fitted(self, context: list[int], following: int) -> list[int]:
        if self._cut is None:
            return context
        if following >= self._cut:
            raise InputError(f"a max_length of {self._cut:,} leaves no room for a prompt before its answer")
        return context[following - self._cut :]

    def _run(self, requests: Sequence[Generate | Score], quiet: bool) -> list[Any]:
        """A `Completion` or `LogProbs` for each request, in their order."""
        results: dict[int, Completion | LogProbs] = dict(
            tqdm(self._engine.run(requests), "longscore", len(requests), disable=quiet)
        )
        return [results[index] for index in range(len(requests))]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    sys.exit(run_command(cli_evaluate, InputError, NumericalError, ProcessLost))
