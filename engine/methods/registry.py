"""The `@method` decorator, and the resolving of a method's parameters for a model and a length."""

import functools
import hashlib
import inspect
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any, TypeVar, get_type_hints, overload

from engine.errors import InputError, unknown_name
from engine.methods.facets import POSITIONS, Facet
from engine.methods.parameters import AUTO, Numbers, Parameter, Value, Vector, kind_of
from engine.methods.positions.plan import Context
from evalsuite.notebook_hash import is_from_notebook, notebook_hash

log = logging.getLogger(__name__)

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Value = TypeVar("_Value")
_FITTED_FACTOR = "max(1, n / L)"
# The built-in methods of the first release. A plug-in may have taken any other name before we did.
_RESERVED_NAMES = (
    *("native", "none", "truncate", "logn", "alibi", "alibi-pi", "dynamic-alibi-pi", "rerope"),
    *("leaky-rerope", "self-extend", "dual-chunk", "string", "streaming", "lm-infinite", "linear"),
    *("dynamic-linear", "ntk", "theta", "dynamic-ntk", "ntk-mixed", "ntk-by-parts", "yarn"),
    *("dynamic-yarn", "llama3", "longrope"),
)


@dataclass(frozen=True)
class Method:
    """A registered method: its function, its parameters, and what its author declared of it."""

    name: str
    function: Callable[..., Any]  # as its author wrote it
    apply: Callable[..., Any]  # from a value of its facet to another. For most methods it is `function`
    parameters: Mapping[str, Parameter]
    paper: str | None
    reach: str | None
    neutral: Mapping[str, str] | None
    source_hash: str | None  # of a plug-in
    facet: Facet
    is_baseline: bool  # it stands for the model without a method
    strips: bool  # it takes away the checkpoint's scaling, with the length that the scaling added

    @property
    def file(self) -> str:
        return inspect.getfile(self.function)

    def current_hash(self) -> str | None:
        """What a run folder knows a plug-in by. A notebook's variables may have changed since it was made."""
        return (
            notebook_hash(self.function, self.parameters)
            if is_from_notebook(self.function)
            else self.source_hash
        )

    def parse(self, key: str, text: str) -> Value:
        if key not in self.parameters:
            if not self.parameters:
                raise InputError(f"{self.name} takes no parameters, but was given '{key}'")
            raise unknown_name(f"{self.name} parameter", key, self.parameters)
        try:
            return self.parameters[key].parse(text)
        except ValueError as error:
            raise InputError(f"{self.name}: {key} {error}") from error

    def resolve(self, settings: Mapping[str, Value], ctx: Context, fit: bool = True) -> dict[str, Value]:
        """Every parameter's value. Unless `fit`, one that is auto stays so."""
        parameters = self.parameters
        fitted = [key for key, value in settings.items() if value == AUTO and parameters[key].fitted]
        given = {key: value for key, value in settings.items() if key not in fitted}
        values = {key: parameter.default for key, parameter in parameters.items()} | given
        if missing := [key for key in parameters if parameters[key].required and key not in settings]:
            raise ValueError(f"{missing[0]} has no default; set it as in {self.name}:{missing[0]}=...")
        # A default may depend on a fitted parameter's own default, and a fitted one on any default.
        formulas = [(key, p.derived) for key, p in parameters.items() if key not in given and p.derived]
        for key, formula in formulas + [(key, parameters[key].fitted or "") for key in fitted if fit]:
            try:
                number = evaluate_formula(formula, ctx, values)
                values[key] = None if number is None else parameters[key].number(number)
            except ValueError as error:
                raise ValueError(f"{key} = {formula}: {error}") from error
        return values if fit else values | dict.fromkeys(fitted, AUTO)

    def __call__(self, value: _Value, ctx: Context, settings: Mapping[str, Value]) -> _Value:
        """Applies the method to the value of its facet, such as a Plan."""
        values = self.resolve(settings, ctx).items()
        arguments = {key: v.tensor() if isinstance(v, Numbers) else v for key, v in values}
        result: _Value = self.apply(value, ctx, **arguments)
        if not isinstance(result, wanted := self.facet.value_type):
            raise ValueError(f"it must return a {wanted.__name__}, and returned {type(result).__name__}")
        return result


def _divisor(number: int, at_least: float) -> int:
    found = next((d for d in range(max(1, math.ceil(at_least)), number + 1) if number % d == 0), None)
    if found is None:
        raise ValueError(f"{number} is too small for this length")
    return found


_FUNCTIONS = vars(math) | {"divisor": _divisor}


@functools.cache
def _compiled(formula: str) -> CodeType:
    return compile(formula, f"the formula {formula}", "eval")


def evaluate_formula(formula: str, ctx: Context, values: Mapping[str, Value]) -> float:
    """Formulas come from a method's source, never from a spec. They are text so that they can be listed."""
    names = {"L": ctx.trained_len, "n": ctx.total_len, "b": ctx.base, "d": ctx.rotary_dim or ctx.head_dim}
    result: float = eval(_compiled(formula), _FUNCTIONS, names | dict(values))
    return result


METHODS: dict[str, Method] = {}


@overload
def method(function: _Function) -> _Function: ...
@overload
def method(
    *,
    paper: str | None = None,
    reach: str | None = None,
    defaults: Mapping[str, str] | None = None,
    auto: Mapping[str, str] | None = None,
    neutral: Mapping[str, str | float] | None = None,
) -> Callable[[_Function], _Function]: ...
def method(
    function: Any = None,
    *,
    paper: str | None = None,
    reach: str | None = None,
    defaults: Mapping[str, str] | None = None,
    auto: Mapping[str, str] | None = None,
    neutral: Mapping[str, str | float] | None = None,
) -> Any:
    """Registers `function(plan, ctx, *, key=default, ...)` under its name, with hyphens.

    `reach` and the values of the mappings are formulas over the parameters, the window L, the request's
    length n, the base b and the rotary size d. `defaults` gives defaults that depend on the model. `auto`
    says what key=auto means; without it, a `factor` is fitted as n / L. `neutral` settings change nothing.
    """
    decorator = built_in(paper=paper, reach=reach, defaults=defaults, auto=auto, neutral=neutral)
    return decorator if function is None else decorator(function)


def built_in(**facts: Any) -> Callable[[_Function], _Function]:
    """`@method` for our own methods, which may also set `facet`, `is_baseline` and `strips`."""
    return functools.partial(_register, **facts)


def _register(
    function: _Function,
    defaults: Mapping[str, str] | None = None,
    auto: Mapping[str, str] | None = None,
    **facts: Any,
) -> _Function:
    declared = list(inspect.signature(function).parameters.values())
    if len(declared) < 2 or any(p.kind is p.KEYWORD_ONLY for p in declared[:2]):
        raise InputError(f"the method {function.__name__} must start with the arguments (plan, ctx)")
    fitted = {"factor": _FITTED_FACTOR} if auto is None else auto
    parameters = keyword_parameters(function, declared[2:], defaults, fitted)
    if unknown := {*(defaults or ()), *(auto or ()), *(facts.get("neutral") or ())} - parameters.keys():
        names = ", ".join(sorted(unknown))
        raise InputError(f"the @method of {_name(function)} names {names}, which it does not take")
    register(function, parameters, **facts)
    return function


def _name(function: Callable[..., Any]) -> str:
    return function.__name__.lower().replace("_", "-")


def register(
    function: Callable[..., Any],
    parameters: Mapping[str, Parameter],
    paper: str | None = None,
    reach: str | None = None,
    neutral: Mapping[str, str | float] | None = None,
    facet: Facet = POSITIONS,
    is_baseline: bool = False,
    strips: bool = False,
    apply: Callable[..., Any] | None = None,
) -> None:
    name, apply = _name(function), apply or function
    source_hash = None if function.__module__.startswith("engine.methods.") else _hash(function)
    formulas = None if neutral is None else {key: str(value) for key, value in neutral.items()}
    # A module may define its method again, as a notebook does. A notebook's may also move to a file.
    if (old := METHODS.get(name)) and old.function.__module__ != function.__module__:
        if (old.source_hash or name in _RESERVED_NAMES) and not is_from_notebook(old.function):
            where = f"defined in {old.file}" if old.source_hash else "built in"
            raise InputError(f"the method {name} is already {where}; give it another name")
        whose = "earlier" if old.source_hash else "built-in"
        log.warning("The plug-in's %s takes the place of the %s method of that name.", name, whose)
    METHODS[name] = Method(
        name, function, apply, parameters, paper, reach, formulas, source_hash, facet, is_baseline, strips
    )


def keyword_parameters(
    function: Callable[..., Any],
    declared: Iterable[inspect.Parameter],
    derived: Mapping[str, str] | None = None,
    fitted: Mapping[str, str] | None = None,
) -> dict[str, Parameter]:
    """Those of the function's arguments that a spec can set. The mappings hold formulas."""
    # "Tensor" serves a file that imports torch only for type checkers.
    hints = get_type_hints(function, localns={"Tensor": Vector}, include_extras=True)
    derived, fitted, parameters = derived or {}, fitted or {}, {}
    for p in declared:
        default = None if p.default is p.empty else p.default
        # An unannotated `factor=2` should also take 2.5.
        annotation = hints.get(p.name, float if type(default) is int else type(default))
        try:
            kind, positive = kind_of(annotation)
        except ValueError as error:
            raise InputError(f"the parameter {p.name} of {function.__name__} {error}") from error
        required = p.default is p.empty and p.name not in derived
        formula = fitted.get(p.name) if kind is float or (kind is int and p.name != "factor") else None
        parameters[p.name] = Parameter(kind, positive, default, required, derived.get(p.name), formula)
    return parameters


def _hash(function: Callable[..., Any]) -> str:
    """Of the whole file, since a method may call the helpers beside it."""
    try:
        source = "".join(inspect.findsource(function)[0])
    except OSError:  # typed at the prompt
        source = repr((function.__code__.co_code, function.__code__.co_names))
    return hashlib.sha256(source.encode()).hexdigest()[:12]
