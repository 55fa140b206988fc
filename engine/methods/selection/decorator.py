"""The `@selection` decorator, which makes a method of a function that chooses blocks of keys."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, overload

from engine.errors import InputError
from engine.methods.facets import SELECTION
from engine.methods.parameters import Parameter, check_question
from engine.methods.positions.plan import Context
from engine.methods.public_view import PublicView
from engine.methods.registry import keyword_parameters, register
from engine.methods.selection.inputs import SelectionInput
from engine.methods.selection.rule import PrefillRule, Selection

if TYPE_CHECKING:
    from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Every selection method has this parameter, after its own.
SHARED_PARAMETERS = {"question": Parameter(str, default="hidden")}


@overload
def selection(function: _Function) -> _Function: ...
@overload
def selection(
    *, paper: str | None = None, neutral: Mapping[str, str | float] | None = None
) -> Callable[[_Function], _Function]: ...
def selection(
    function: Any = None, *, paper: str | None = None, neutral: Mapping[str, str | float] | None = None
) -> Any:
    """Registers `function(x, *, key=default, ...)` under its name, with hyphens, as sparse prefill.

    It is given a `SelectionInput`, and returns a boolean mask of the key blocks to read, of shape
    [heads or KV heads, query blocks, key blocks]. Its first two dimensions may broadcast. A query always
    reads its own block, and never a later key. `neutral` settings choose every block. The method also takes
    `question`.
    """

    def decorator(function: _Function) -> _Function:
        def apply(value: Selection, ctx: Context, **arguments: Any) -> Selection:
            def choose(x: SelectionInput) -> list[Tensor]:
                mask = function(PublicView(x, SelectionInput), **arguments)
                return [_with_diagonal(mask, x, ctx.heads)]

            return with_prefill(value, PrefillRule(choose))

        _register(function, 1, apply, paper=paper, neutral=neutral)
        return function

    return decorator if function is None else decorator(function)


def built_in_selection(**facts: Any) -> Callable[[_Function], _Function]:
    """Registers `function(selection, ctx, *, key=default, ...)`, which fills in a `Selection`."""

    def decorator(function: _Function) -> _Function:
        _register(function, 2, function, **facts)
        return function

    return decorator


def with_prefill(value: Selection, rule: PrefillRule) -> Selection:
    return replace(value, prefill=(rule,) * value.layers)


def _register(function: Callable[..., Any], positional: int, apply: Callable[..., Any], **facts: Any) -> None:
    declared: Sequence[inspect.Parameter] = list(inspect.signature(function).parameters.values())
    if not declared or declared[0].kind is declared[0].KEYWORD_ONLY:
        raise InputError(f"the selection rule {function.__name__} must start with the argument x")
    own = keyword_parameters(function, declared[positional:])
    if "question" in own:
        raise InputError(f"{function.__name__} must not take question, which every selection rule has")
    if unknown := sorted((facts.get("neutral") or {}).keys() - own.keys()):
        raise InputError(f"the @selection of {function.__name__} names {unknown[0]}, which it does not take")

    def without_question(value: Selection, ctx: Context, question: str, **arguments: Any) -> Any:
        check_question(question)
        return apply(value, ctx, **arguments)

    register(function, own | SHARED_PARAMETERS, facet=SELECTION, apply=without_question, **facts)


def _with_diagonal(mask: object, x: SelectionInput, heads: int) -> Tensor:
    import torch

    is_own = x.block_distances == 0
    if not isinstance(mask, torch.Tensor) or mask.dtype != torch.bool:
        raise ValueError(
            f"it must return a boolean tensor, not {getattr(mask, 'dtype', type(mask).__name__)}"
        )
    allowed = (1, x.kv_heads, heads), (1, len(is_own)), (is_own.shape[1],)
    shape = (1,) * (3 - mask.ndim) + mask.shape
    if len(shape) > 3 or any(size not in sizes for size, sizes in zip(shape, allowed, strict=True)):
        wanted = f"[{heads} or {x.kv_heads}, {len(is_own)}, {is_own.shape[1]}]"
        raise ValueError(
            f"it must return shape {wanted} (heads, query blocks, key blocks), not {list(shape)}"
        )
    chosen = mask.to(is_own.device).reshape(shape) | is_own
    return chosen.expand(x.kv_heads, -1, -1) if len(chosen) == 1 else chosen
