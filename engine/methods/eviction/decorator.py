"""The `@eviction` decorator, which makes a method of a function that scores cached entries."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeVar, overload

from engine.errors import InputError
from engine.methods.eviction.inputs import EvictionInput
from engine.methods.eviction.rule import Eviction
from engine.methods.facets import EVICTION
from engine.methods.parameters import Parameter, Value, check_question
from engine.methods.positions.plan import Context
from engine.methods.public_view import PublicView
from engine.methods.registry import keyword_parameters, register

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Every eviction method has these parameters, before its own.
BUDGET_PARAMETERS = {
    "keep": Parameter(float, positive=True, derived="None if tokens else 0.25"),
    "tokens": Parameter(int, positive=True),
    "question": Parameter(str, default="hidden"),
    "adaptive": Parameter(bool, default=False),
    "floor": Parameter(float, default=0.2),
}


@overload
def eviction(function: _Function) -> _Function: ...
@overload
def eviction(*, paper: str | None = None) -> Callable[[_Function], _Function]: ...
def eviction(function: Any = None, *, paper: str | None = None) -> Any:
    """Registers `function(x, *, key=default, ...)` under its name, with hyphens.

    It is given an `EvictionInput`, and returns scores of shape [KV heads, tokens]. The entries with the
    highest scores stay, and an infinite score protects one. The method also takes `keep`, `tokens`,
    `question`, `adaptive` and `floor`.
    """
    decorator = built_in_eviction(paper, is_plugin=True)
    return decorator if function is None else decorator(function)


def built_in_eviction(
    paper: str | None = None,
    defaults: Mapping[str, Value] | None = None,
    prepare: Callable[..., Eviction] | None = None,
    reads_entries: bool = True,
    is_plugin: bool = False,
) -> Callable[[_Function], _Function]:
    """`prepare(rule, **parameters)` checks the function's own parameters, and completes the rule."""

    def decorator(function: _Function) -> _Function:
        declared = list(inspect.signature(function).parameters.values())
        if not declared or declared[0].kind is declared[0].KEYWORD_ONLY:
            raise InputError(f"the eviction rule {function.__name__} must start with the argument x")
        own = keyword_parameters(function, declared[1:])
        if taken := sorted(own.keys() & BUDGET_PARAMETERS.keys()):
            raise InputError(f"{function.__name__} must not take {taken[0]}, which every eviction rule has")
        shared = {
            key: replace(parameter, default=(defaults or {}).get(key, parameter.default))
            for key, parameter in BUDGET_PARAMETERS.items()
        }

        def apply(rule: Eviction, ctx: Context, **values: Any) -> Eviction:
            arguments = {key: values.pop(key) for key in own}

            def score(x: EvictionInput) -> Any:
                return function(PublicView(x, EvictionInput) if is_plugin else x, **arguments)

            rule = replace(_with_budget(rule, **values), score=score, reads_entries=reads_entries)
            return _checked(prepare(rule, **arguments) if prepare else rule)

        register(function, shared | own, paper=paper, neutral={"keep": 1}, facet=EVICTION, apply=apply)
        return function

    return decorator


def _with_budget(
    rule: Eviction, keep: float | None, tokens: int | None, question: str, adaptive: bool, floor: float
) -> Eviction:
    if keep and tokens:
        raise ValueError("keep and tokens are two ways to give the budget; set one")
    if keep and keep > 1:
        raise ValueError(f"keep is the share of the cache that stays, so it is at most 1, not {keep:g}")
    check_question(question)
    if not 0 <= floor <= 1:
        raise ValueError(f"floor must be from 0 to 1, not {floor:g}")
    budget = min(tokens or share_of(rule.cached_tokens, keep or 1), rule.cached_tokens)
    budgets = (budget,) * len(rule.budgets)
    return replace(rule, budgets=budgets, scope="layer" if adaptive else "head", floor=floor)


def share_of(count: int, share: float) -> int:
    """Rounded down, and at least 1. The share is the decimal that was typed, so 0.29 of 100 is 29."""
    return max(1, math.floor(Fraction(repr(share)) * count))


def _checked(rule: Eviction) -> Eviction:
    protected, budget = rule.keeps_first + rule.keeps_last, min(rule.budgets)
    if rule.evicts and budget < protected:
        raise ValueError(
            f"it keeps {budget:,} of a context's {rule.cached_tokens:,} tokens, which is fewer than the "
            f"{protected:,} that it protects. Raise keep, or set tokens"
        )
    return rule
