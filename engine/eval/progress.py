"""Shows how far a run is and how long is left: a bar on a terminal or in a notebook, lines in a log."""

import html
import math
import time
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from evalsuite.terminal import in_notebook

_SECONDS_BETWEEN_REDRAWS = 0.5  # in a notebook
_SECONDS_BETWEEN_LINES = 15
_SECONDS_TO_ESTIMATE = 5  # the first steps also plan, allocate and compile


class _NotebookBar:
    """One output of the cell, which is redrawn in place. Unlike rich's bar, it needs no ipywidgets."""

    def __init__(self) -> None:
        from IPython.display import display

        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def draw(self, share: float, text: str) -> None:
        bar = f'<progress value="{share:.3f}"></progress> {html.escape(text)}'
        self._output.update({"text/plain": text, "text/html": bar}, raw=True)

    def clear(self) -> None:
        self._output.update({"text/plain": ""}, raw=True)


class RunProgress:
    def __init__(self, console: Console, title: str, samples: int, work: float) -> None:
        """`work` is that of all the rounds, in any unit."""
        self._console, self._title, self._samples = console, title, samples
        self._finished = 0
        self._work, self._before_round, self._round = work, 0.0, 0.0
        self._started, self._last_line = time.monotonic(), -math.inf
        self._bar = Progress(
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=1)
        self._in_notebook = _NotebookBar() if in_notebook() else None

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        self.update(0)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if self._console.is_terminal:
            self._bar.stop()
        if self._in_notebook:
            self._in_notebook.clear()
        if kind is None:
            self._console.print(f"Finished {self._title} in {clock(time.monotonic() - self._started)}.")

    def sample_finished(self) -> None:
        self._finished += 1

    def begin_round(self, work: float) -> None:
        self._before_round, self._round = self._before_round + self._round, work

    def update(self, share_of_round: float) -> None:
        share = min((self._before_round + share_of_round * self._round) / self._work, 1)
        now = time.monotonic()
        left = (now - self._started) * (1 - share) / max(share, 1e-9)
        text = f"{share:4.0%}  {self._finished:,} of {self._samples:,} samples of {self._title}"
        if now - self._started > _SECONDS_TO_ESTIMATE:
            text += f", about {clock(left)} left"
        self._bar.update(self._task, completed=share, description=text)
        # Lines thin out as a run goes on, so that a day's log stays short.
        interval = max(_SECONDS_BETWEEN_LINES, (now - self._started) / 20)
        if self._in_notebook:
            if now - self._last_line > _SECONDS_BETWEEN_REDRAWS:
                self._in_notebook.draw(share, text)
                self._last_line = now
        elif not self._console.is_terminal and now - self._last_line > interval:
            self._console.print(text)
            self._last_line = now


def clock(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {whole} s" if minutes else f"{whole} s"
