"""Turns evidence and the items around it into text: the context, the question and its answers."""

import re
from collections.abc import Sequence
from random import Random

from evalsuite.build.items import Pool
from evalsuite.build.plans import Copy
from evalsuite.build.wording import CHINESE, ENGLISH
from evalsuite.errors import SuiteError

_FIRST_ID, _ID_COUNT = 0xA00000, 0x600000  # six hex digits, of which the first is a letter


class Ids:
    """One for each copy of each item. None comes twice, or occurs in an item."""

    def __init__(self, pool: Pool, seed: int) -> None:
        self._rng = Random(f"{seed} ids")
        self._items = len(pool.items)
        self._ids = list[str]()
        texts = (" ".join((item.text, item.question, *item.answers)).upper() for item in pool.items)
        self._taken = {id for text in texts for id in re.findall("(?=([A-F][0-9A-F]{5}))", text)}

    def of(self, copy: Copy) -> str:
        place = copy.turn * self._items + copy.item.number
        while len(self._ids) <= place:
            if len(self._taken) > 0.9 * _ID_COUNT:
                raise SuiteError("the pool has more items than there are ids; give it under five million")
            if (id := f"{_FIRST_ID + self._rng.randrange(_ID_COUNT):X}") not in self._taken:
                self._taken.add(id)
                self._ids.append(id)
        return self._ids[place]


class Writer:
    def __init__(self, pool: Pool, ability: str, ids: Ids) -> None:
        self._pool, self._ability, self._ids = pool, ability, ids
        self._wording = CHINESE if pool.chinese else ENGLISH
        self.answer_prefix = self._wording.answer_prefix
        self.labels = sorted({item.target for item in pool.items}) if pool.kind == "cls" else []
        self.metric = self._metric()
        # Then every item is evidence, and has a line in the answer.
        self.asks_for_all = ability == "global" and pool.kind in ("sum", "tran")

    def _metric(self) -> str:
        kind, ability = self._pool.kind, self._ability
        if kind == "qa":
            return "id-f1" if ability == "global" else "contains"
        if kind == "cls":
            named = {"explicit-single": "label", "global": "label", "semantic-multiple": "count"}
            return named.get(ability, "id-f1")
        if ability.startswith("semantic"):
            return "id-f1"
        return ("rouge-l" if kind == "sum" else "bleu") + "-zh" * self._pool.chinese_targets

    def line(self, copy: Copy) -> str:
        return self._wording.item.format(id=self._ids.of(copy), text=copy.item.text)

    def opening(self, evidence: Sequence[Copy], shown: Sequence[Copy]) -> str:
        """The instruction, and a worked example made of these items."""
        labels = self._wording.labels.format(", ".join(self.labels)) if self.labels else ""
        example = "".join(map(self.line, shown)) + self.question(evidence)
        answer = self.answers(evidence, shown)[0]
        return f"{self._wording.instruction}{labels}\n\n{example}{self.answer_prefix} {answer}\n\n"

    def question(self, evidence: Sequence[Copy]) -> str:
        ids = [self._ids.of(copy) for copy in evidence]
        clues = [copy.item.question or copy.item.target for copy in evidence]
        text = self._wording.questions[f"{self._pool.kind} {self._ability}"].format(
            ids=", ".join(ids),
            clues=clues[0] if len(clues) == 1 else "".join(f"\n- {clue}" for clue in clues),
            pairs="".join(f"\n- {id}: {clue}" for id, clue in zip(ids, clues, strict=True)),
            label=evidence[0].item.target,
            language=self._wording.languages[not self._pool.chinese_targets],
        )
        return self._wording.question.format(text)

    def answers(self, evidence: Sequence[Copy], shown: Sequence[Copy]) -> list[str]:
        if self.metric == "id-f1":
            return [", ".join(map(self._ids.of, evidence))]
        if self.metric == "count":
            return [str(len(evidence))]
        asked = shown if self.asks_for_all else evidence
        return (
            list(asked[0].item.answers)
            if len(asked) == 1
            else ["\n".join(copy.item.target for copy in asked)]
        )
