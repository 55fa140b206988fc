"""What the engine is asked, and what it answers."""

from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from math import exp, fsum, inf
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from engine.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_MOST_TOP_LOG_PROBS = 100  # for each token, so that nothing of size tokens x vocabulary can be asked for

StopReason = Literal["stop_id", "stop_string", "answered", "length"]


def spec_of(scaling: str, method: str | None) -> str:
    """The spec that a caller gave under either of its two names."""
    if method is not None and scaling not in ("native", method):
        raise InputError(f"method is another name for scaling; give one, not '{method}' and '{scaling}'")
    return scaling if method is None else method


def token_ids(ids: Any, name: str) -> Sequence[int]:
    """Token ids as Python ints, from any iterable, array or tensor of whole numbers."""
    if isinstance(ids, range) or (isinstance(ids, array) and ids.typecode == "i"):
        return ids
    if isinstance(ids, str | bytes | bytearray | Mapping):
        raise InputError(
            f"{name} takes token ids, not a {type(ids).__name__}; encode text with engine.tokenizer.encode"
        )
    try:
        checked = array("i", ids.tolist() if hasattr(ids, "tolist") else ids)
    except (TypeError, OverflowError) as error:
        raise InputError(f"{name} must be one flat list of token ids ({error})") from None
    return tuple(checked) if isinstance(ids, tuple) else checked.tolist()


@dataclass(frozen=True, init=False)
class Generate:
    """A request to continue `tokens`. `method` is another name for `scaling`.

    At a `temperature` of 0 each token is the likeliest one. Above 0 it is sampled, from among those that
    `top_k` and then `top_p` leave. The random numbers depend only on `seed` and the prompt.

    `context_len` says where the context ends and the question begins, by default at the prompt's end. Only
    eviction, codecs and sparse attention look at it.
    """

    tokens: Sequence[int]
    _: KW_ONLY
    max_new_tokens: int
    scaling: str
    stop_ids: Collection[int] | None  # None: the checkpoint's
    stop_strings: Sequence[str]
    min_new_tokens: int  # no stop id is chosen until this many tokens are out
    repetition_penalty: float  # on every id of the prompt and the output, as in transformers
    # Given the text so far, whether the rest is of no use. Past 128 tokens it is not asked at every one.
    stop_when: Callable[[str], bool] | None
    context_len: int | None
    temperature: float
    top_p: float | None  # keeps the fewest likeliest ids whose probabilities add up to this
    top_k: int | None  # keeps so many of the likeliest ids
    seed: int

    def __init__(
        self,
        tokens: Iterable[int],
        *,
        max_new_tokens: int,
        scaling: str = "native",
        stop_ids: Iterable[int] | None = None,
        stop_strings: Iterable[str] = (),
        min_new_tokens: int = 0,
        repetition_penalty: float = 1.0,
        stop_when: Callable[[str], bool] | None = None,
        context_len: int | None = None,
        temperature: float = 0.0,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int = 0,
        method: str | None = None,
    ) -> None:
        vars(self).update(
            tokens=token_ids(tokens, "a request"),
            max_new_tokens=max_new_tokens,
            scaling=spec_of(scaling, method),
            stop_ids=stop_ids if stop_ids is None else _stop_ids(stop_ids),
            stop_strings=stop_strings if isinstance(stop_strings, Sequence) else tuple(stop_strings),
            min_new_tokens=min_new_tokens,
            repetition_penalty=repetition_penalty,
            stop_when=stop_when,
            context_len=context_len,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
        )
        if not self.tokens:
            raise InputError("a prompt needs at least one token")
        if context_len is not None and not 0 < context_len <= len(self.tokens):
            raise InputError(f"context_len must be from 1 to the prompt's length, not {context_len}")
        if max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
        if not 0 < repetition_penalty < inf:
            raise InputError(f"repetition_penalty must be a finite number above 0, not {repetition_penalty}")
        if isinstance(stop_strings, str) or not all(self.stop_strings):
            raise InputError(f"stop_strings must be a list of non-empty strings, not {self.stop_strings!r}")
        self._check_sampling()

    def _check_sampling(self) -> None:
        temperature, top_p, top_k = self.temperature, self.top_p, self.top_k
        if not (isinstance(temperature, Real) and 0 <= temperature < inf):
            raise InputError(f"temperature must be a finite number, 0 or above, not {temperature!r}")
        if top_p is not None and not (isinstance(top_p, Real) and 0 < top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if top_k is not None and not (isinstance(top_k, Integral) and top_k >= 1):
            raise InputError(f"top_k must be a whole number, at least 1, not {top_k!r}")
        if not isinstance(self.seed, Integral):
            raise InputError(f"seed must be a whole number, not {self.seed!r}")
        if not temperature and (top_p or top_k):
            raise InputError(f"{'top_p' if top_p else 'top_k'} does nothing without a temperature above 0")

    @property
    def method(self) -> str:
        return self.scaling


def _stop_ids(ids: Iterable[Any]) -> Collection[int]:
    # A tokenizer with no EOS gives None for its id, which stops nothing.
    if isinstance(ids, list | tuple | set | frozenset):
        return type(ids)(token_ids([id for id in ids if id is not None], "stop_ids"))
    return token_ids(ids, "stop_ids")


@dataclass(frozen=True, init=False)
class Score:
    """A request for the log-probability of each token after the context.

    With no `context_len`, every token but the first is scored, and a method that depends on the length
    sees all of `tokens` as the prompt. With one, it sees the context, as it would when generating.
    `last` keeps only that many of the final values, and changes none of them.

    Eviction, codecs and sparse attention have their boundary after the context, or with no `context_len`
    before the `last` tokens. With `question_len`, so many tokens just before that place are a question, which
    the method may not see. `method` is another name for `scaling`.

    `baseline` is a second spec. With it, the result also compares the two specs' next-token distributions.
    `top_log_probs` asks for so many of the likeliest ids at each scored token. `attention_at` asks for
    statistics of the attention of the tokens at these indices, whether or not they are scored.
    """

    tokens: Sequence[int]
    _: KW_ONLY
    context_len: int | None
    last: int | None
    question_len: int
    scaling: str
    baseline: str | None
    top_log_probs: int
    attention_at: tuple[int, ...]  # rising

    def __init__(
        self,
        tokens: Iterable[int],
        *,
        context_len: int | None = None,
        last: int | None = None,
        question_len: int = 0,
        scaling: str = "native",
        baseline: str | None = None,
        top_log_probs: int = 0,
        attention_at: Iterable[int] = (),
        method: str | None = None,
    ) -> None:
        vars(self).update(
            tokens=token_ids(tokens, "a request"),
            context_len=context_len,
            last=last,
            question_len=question_len,
            scaling=spec_of(scaling, method),
            baseline=baseline,
            top_log_probs=top_log_probs,
            attention_at=_query_indices(attention_at),
        )
        if context_len is not None and context_len < 1:
            raise InputError("a context needs at least one token")
        if len(self.tokens) <= (context_len or 1):
            raise InputError("nothing is left to score: there must be a token after the context")
        if last is not None and not 0 < last <= len(self.tokens) - (context_len or 1):
            raise InputError(f"last must be from 1 to the number of tokens after the context, not {last}")
        if question_len and not 0 < question_len < boundary_of(self, sees_question=True):
            raise InputError(
                f"question_len must be shorter than the context that it ends, not {question_len}"
            )
        if not (isinstance(top_log_probs, Integral) and 0 <= top_log_probs <= _MOST_TOP_LOG_PROBS):
            raise InputError(
                f"top_log_probs must be a whole number from 0 to {_MOST_TOP_LOG_PROBS}, not {top_log_probs!r}"
            )
        if outside := [index for index in self.attention_at if not 0 <= index < len(self.tokens) - 1]:
            raise InputError(
                f"attention_at takes indices from 0 to {len(self.tokens) - 2}, not {outside[0]}: "
                "nothing is predicted from the last token, so it has no attention"
            )

    @property
    def method(self) -> str:
        return self.scaling


class InputLengthScore(Score):
    """A score whose length, as methods are told it, leaves out the last token, which the model never reads.

    lm-evaluation-harness counts so. At the end of its original window, that decides LongRoPE's table.
    """


def _query_indices(indices: Any) -> tuple[int, ...]:
    try:
        listed = tuple(array("i", indices.tolist() if hasattr(indices, "tolist") else indices))
    except (TypeError, OverflowError) as error:
        raise InputError(f"attention_at must be one flat list of token indices ({error})") from None
    if listed != tuple(sorted(set(listed))):
        raise InputError("the indices of attention_at must rise, and none may come twice")
    return listed


Request: TypeAlias = Generate | Score


def boundary_of(request: Request, sees_question: bool) -> int:
    """The index of the first token after the context that a method acts on. It is 0 if a score has none."""
    length = len(request.tokens)
    if isinstance(request, Generate):
        return length if sees_question else request.context_len or length
    end = request.context_len or (length - request.last if request.last else 0)
    return end if sees_question else end - request.question_len


@dataclass(frozen=True)
class Usage:
    """What a request cost."""

    seconds: float = 0.0  # its share of the steps that computed it
    cache_bytes: int = 0  # that its cache takes in whole pages; with compression, after that
    cut_tokens: int = 0  # of its prompt, by a method
    _: KW_ONLY
    kept_bytes: int = 0  # of the entries that its cache holds at its last token
    kept_is_nominal: bool = False  # whether those are a codec's bytes, while the cache holds decoded values
    peak_bytes: int = 0  # as `cache_bytes`, at the most. It includes what compressing holds for a time
    entries_read: float = 0.0  # by its last token, as the mean over layers and KV heads
    density: float = 1.0  # the share of causal query-key pairs computed, in the layers that methods act on
    selection_seconds: float | None = 0.0  # the part of `seconds` spent choosing keys. None if not timed


def total_time(parts: Sequence[float | None]) -> float | None:
    """It is unknown if any part is."""
    known = [part for part in parts if part is not None]
    return fsum(known) if len(known) == len(parts) else None


@dataclass(frozen=True)
class Completion:
    text: str  # without special tokens, and cut before a stop string
    tokens: tuple[int, ...]  # all that was generated, a stop id included
    stop_reason: StopReason
    usage: Usage = field(default=Usage(), compare=False, repr=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionStats:
    """Where some tokens of a score put their attention. A token that a method cut out has NaN.

    The three kinds of mass are the parts of one head's weights, and so add up to 1.
    """

    layers: tuple[int, ...]  # those with attention
    tokens: tuple[int, ...]  # the request's `attention_at`
    entropy: "NDArray[np.float32]"  # [layers, heads, tokens], in nats
    sink_mass: "NDArray[np.float32]"  # likewise: the weight on the first four keys
    learned_sink_mass: "NDArray[np.float32]"  # likewise: the weight on the head's learned sink, if it has one
    # [layers, heads, tokens, bins]: the weight on the other keys, at the distances 0, 1, 2-3, 4-7 and so on.
    mass_by_distance: "NDArray[np.float32]"
    # [layers, the request's tokens]: the share of heads in which the last of `tokens` read each key.
    keys_read: "NDArray[np.float32]"


@dataclass(frozen=True)
class LogProbs:
    values: tuple[float, ...]  # natural logarithms, one per scored token
    usage: Usage = field(default=Usage(), compare=False, repr=False)
    _: KW_ONLY
    # With a baseline, one per scored token: KL(baseline || method), and whether their likeliest ids agree.
    divergences: tuple[float, ...] = field(default=(), repr=False)
    agreements: tuple[bool, ...] = field(default=(), repr=False)
    # If they were asked for, one per scored token: the log-probabilities of its likeliest ids, falling.
    top_log_probs: tuple[dict[int, float], ...] = field(default=(), repr=False, hash=False)
    attention: AttentionStats | None = field(default=None, compare=False, repr=False)

    @property
    def total(self) -> float:
        return fsum(self.values)

    @property
    def perplexity(self) -> float:
        return exp(-self.total / len(self.values))


Result: TypeAlias = Completion | LogProbs


def successes(
    outcomes: Iterable[tuple[int, Result | Exception]], on_error: Callable[[int, Exception], object] | None
) -> Iterator[tuple[int, Result]]:
    """Yields each index with its result. An exception goes to `on_error`, or is raised if there is none."""
    for index, outcome in outcomes:
        if not isinstance(outcome, Exception):
            yield index, outcome
        elif on_error:
            on_error(index, outcome)
        else:
            raise outcome
