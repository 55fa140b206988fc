"""`inspect`, which the command calls too: it checks its arguments, measures, and draws."""

import base64
import html
import io
import os
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from matplotlib.figure import Figure

from engine.api import Engine
from engine.errors import InputError
from engine.eval.api import plain
from engine.eval.config import listed
from engine.inspect.attention_figures import attention_figures
from engine.inspect.findings import Findings, sampled_rows, score_text
from engine.inspect.loss_figures import loss_figures
from engine.inspect.position_figures import position_figures
from engine.methods.spec import Chain
from engine.requests import token_ids
from evalsuite.data.files import write_atomically
from evalsuite.report.canvas import Picture, paper_style
from evalsuite.suites.perplexity import first_tokens

_LAST_TOKENS = 256
_SHORTEST = 8  # tokens, a quarter of which hold one query
_PANELS = 6
_FORMATS = ("pdf", "svg", "png")
_Method: TypeAlias = str | Callable[..., Any]  # a spec, or the function of a method of the user's


class Inspection:
    """`positions` and `scores` are by spec, with the baseline first. `figures` are by name."""

    def __init__(self, findings: Findings, pictures: Sequence[Picture]) -> None:
        self._findings, self._pictures = findings, pictures
        self.positions, self.scores = findings.positions, findings.scores
        self.figures: dict[str, Figure] = {picture.name: picture.figure for picture in pictures}

    def save(self, folder: str | os.PathLike[str], *, formats: Iterable[str] = ("pdf",)) -> None:
        """Writes each figure in each format, their captions, and all the numbers."""
        out, formats = Path(folder).expanduser(), [formats] if isinstance(formats, str) else list(formats)
        if unknown := [each for each in formats if each not in _FORMATS]:
            raise InputError(f"a figure's format is one of {', '.join(_FORMATS)}, not {unknown[0]!r}")
        with paper_style():
            for picture in self._pictures:
                for format in formats:
                    write_atomically(out / f"{picture.name}.{format}", picture.render(format))
        captions = "".join(f"## {picture.name}\n\n{picture.caption}\n\n" for picture in self._pictures)
        write_atomically(out / "captions.md", captions.encode())
        np.savez_compressed(numbers := io.BytesIO(), **self._arrays())
        write_atomically(out / "numbers.npz", numbers.getvalue())

    def _arrays(self) -> dict[str, Any]:
        """Methods are numbered, since a spec may be no name for a file in the archive."""
        findings, arrays = self._findings, dict[str, Any](specs=self._findings.specs)
        for number, spec in enumerate(findings.specs):
            arrays |= {f"{number}.positions.{k}": v for k, v in vars(self.positions[spec]).items()}
            if self.scores:
                arrays |= {f"{number}.attention.{k}": v for k, v in vars(findings.attention[spec]).items()}
                arrays[f"{number}.loss"] = findings.losses(spec)
        return arrays

    def _repr_html_(self) -> str:
        """A notebook shows this."""
        with paper_style():
            images = [base64.b64encode(picture.render("png")).decode() for picture in self._pictures]
        return "".join(
            f'<figure><img src="data:image/png;base64,{image}" width="{round(110 * picture.bounds.width)}">'
            f"<figcaption>{html.escape(picture.caption)}</figcaption></figure>"
            for image, picture in zip(images, self._pictures, strict=True)
        )


def inspect(
    engine: Engine,
    scaling: _Method | Iterable[_Method],
    *,
    text: str | Iterable[int] | None = None,
    length: int | None = None,
    baseline: _Method = "native",
    last_tokens: int | None = None,
    rows: int = 64,
    layers: Iterable[int] | None = None,
    progress: Callable[[float], object] | None = None,
) -> Inspection:
    """Draws what the methods do beside the baseline. With no `text` it reads no weights.

    The keywords mean what the flags of `longscore inspect` do. `progress` is as for `Engine.run`.
    """
    if not isinstance(engine, Engine):
        raise InputError(f"inspect takes an Engine, not a {type(engine).__name__}; pass Engine(model)")
    for name, value, least in (
        ("length", length, _SHORTEST),
        ("last tokens", last_tokens, 2),
        ("rows", rows, 2),
    ):
        if value is not None and not (isinstance(value, Integral) and value >= least):
            raise InputError(f"the {name} must be a whole number, at least {least}, not {value!r}")
    named = [plain(baseline, "baseline"), *listed(plain(scaling, "scaling"))]
    if others := [spec for spec in named if not isinstance(spec, str)]:
        raise InputError(f"a method is a spec such as 'yarn:factor=4', or its function, not {others[0]!r}")
    specs = list(dict.fromkeys(str(Chain.parse(spec)) for spec in named))
    for spec in specs:
        engine.describe(spec)  # refuses bad parameters
    ids = None if text is None else _ids(engine, text, length)
    length = len(ids) if ids else length or 2 * engine.window
    findings = Findings(engine.window, length, {spec: engine.positions(length, spec) for spec in specs})
    if ids:
        findings.last_tokens = last_tokens or min(_LAST_TOKENS, length // 4)
        if findings.boundary < 2:
            raise InputError(
                f"{last_tokens:,} last tokens leave too little of a text of {length:,} before them"
            )
        shown = _layers_to_show(engine, findings, layers)
        measured = sampled_rows(length, findings.last_tokens, rows)
        findings.scores = score_text(engine, specs, ids, findings.last_tokens, measured, progress)
    with paper_style():
        of_text = [*attention_figures(findings, shown), *loss_figures(findings)] if ids else []
        return Inspection(findings, [*position_figures(findings), *of_text])


def _ids(engine: Engine, text: str | Iterable[int], length: int | None) -> Sequence[int]:
    wanted = length or 2 * engine.window
    is_text = isinstance(text, str)
    ids = first_tokens(str(text), engine.tokenizer, wanted) if is_text else token_ids(text, "text")[:wanted]
    if len(ids) < (needed := length or _SHORTEST):
        raise InputError(f"the text has {len(ids):,} tokens, and {needed:,} are needed")
    return ids


def _layers_to_show(engine: Engine, findings: Findings, layers: Iterable[int] | None) -> list[int]:
    """By default, some of those that methods act on."""
    if layers is None:
        acted_on = findings.positions[findings.specs[0]].layers
        return sorted({acted_on[round(place)] for place in np.linspace(0, len(acted_on) - 1, _PANELS)})
    layers, known = list(dict.fromkeys(layers)), list(engine._info.config.attention_layers)
    if not layers or not set(layers) <= set(known):
        raise InputError(f"the layers must be among those with attention, {known}, and not {layers}")
    return layers
