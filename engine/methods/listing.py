"""`--list-methods`."""

import inspect
import textwrap
from collections.abc import Iterator, Mapping

from engine.methods.eviction.decorator import BUDGET_PARAMETERS
from engine.methods.facets import CODEC, EVICTION, POSITIONS, PROMPT, SELECTION
from engine.methods.parameters import Numbers, Parameter, spell
from engine.methods.plugins import all_methods
from engine.methods.registry import Method
from engine.methods.selection.decorator import SHARED_PARAMETERS

_TITLES = {
    POSITIONS: "Positional methods",
    PROMPT: "Methods that cut the prompt",
    EVICTION: "Eviction rules",
    CODEC: "Codecs",
    SELECTION: "Sparse attention",
}
INHERITED_PARAMETERS = {EVICTION: BUDGET_PARAMETERS, SELECTION: SHARED_PARAMETERS}
BUDGET_MEANINGS = {
    "keep": "the share of the context's entries that stays (default: 0.25, unless tokens is set)",
    "tokens": "the entries that stay for each KV head, in place of keep",
    "question": "hidden (default): the context ends where the question begins; seen: at the prompt's end",
    "adaptive": "true: heads share their budgets by score, as in Ada-KV (default: false, for most rules)",
    "floor": "if adaptive, the share of its budget that each head keeps (default: 0.2, for most rules)",
}
_LEGEND = (
    "L is the model's window, n a request's length with its output budget, b the rotary base and d the "
    "rotary size. Reach is the length that a method is made for, and no limit. Chain methods with +."
)


def list_methods() -> str:
    return "\n".join([*_lines(), textwrap.fill(_LEGEND, 100)])


def _lines() -> Iterator[str]:
    for facet, title in _TITLES.items():
        yield from (title, "-" * len(title), "")
        if facet is EVICTION:
            yield "Each rule takes these parameters, and lists one only where its default differs."
            yield from _labelled(BUDGET_MEANINGS)
        if facet is SELECTION:
            yield "These choose the keys that a query reads, and evict none. Each also takes this parameter."
            yield from _labelled({key: BUDGET_MEANINGS[key] for key in SHARED_PARAMETERS})
        for method in all_methods().values():
            if method.facet is facet:
                yield f"{method.name}: {(inspect.getdoc(method.function) or '').partition(chr(10))[0]}"
                yield from _labelled(_facts(method))


def _facts(method: Method) -> dict[str, str | None]:
    shared = INHERITED_PARAMETERS.get(method.facet, {})
    parameters = [(key, each) for key, each in method.parameters.items() if each != shared.get(key)]
    reach = "any length" if method.reach == "inf" else method.reach or "not stated"
    return {
        "parameters": ", ".join(key + _default(parameter) for key, parameter in parameters),
        "auto": "; ".join(f"{key} = {p.fitted}" for key, p in parameters if p.fitted),
        "reach": reach if method.facet in (POSITIONS, PROMPT) else None,
        "paper": method.paper,
        "plug-in": method.source_hash and f"{method.file} (source {method.current_hash()})",
    }


def _labelled(facts: Mapping[str, str | None]) -> list[str]:
    return [*(f"    {label:<12}{text}" for label, text in facts.items() if text), ""]


def _default(parameter: Parameter) -> str:
    if parameter.derived or parameter.default is not None:
        return f"={parameter.derived or spell(parameter.default)}"
    kind = "vector" if parameter.kind is Numbers else parameter.kind.__name__
    return f" ({'required' if parameter.required else 'optional'} {kind})"
