"""The essays, questions and words that samples are made of: RULER's own, or what `--data` names instead."""

import hashlib
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsuite.data.downloads import hub_file, web_file
from evalsuite.data.files import (
    ROW_SUFFIXES,
    File,
    parse_json,
    read_bytes,
    read_prose,
    read_text,
    stem,
    suffix,
)
from evalsuite.data.rows import Row, read_rows
from evalsuite.errors import SuiteError
from evalsuite.results import group_by
from evalsuite.samples import text_hash
from evalsuite.suites.ruler.templates import COMMIT, REPOSITORY

log = logging.getLogger(__name__)

SHA256 = {
    "essays": "825448033be010042ffd6fc77c32bbcab61f2ef63196f0fc4bfbf5b388a1660e",
    "squad": "80a5225e94905956a6446d296ca1093975c4d3b3260f1d6c8f68bc2ab77182d8",
    "hotpotqa": "e3da074df24e8369009918aa5cdbdd254dadcde4c63f7569d36afd6f2268caa8",
    "words": "affcd6d45fdf3cc843d585c99c97ad615094e760e6c4756b654bab6c73bc2eca",
}
_WORDS_FILE = "english_words.json"
DOWNLOADS: dict[str, Callable[[], Path]] = {
    # The essays' hash has one witness, so a mismatch makes them a stand-in and not an error.
    "essays": lambda: hub_file(
        "baber/paul_graham_essays", "792d672b77d1a67720f7e9820d646358fc18792e", "essays.parquet"
    ),
    "squad": lambda: web_file(
        "https://rajpurkar.github.io", "SQuAD-explorer/dataset/dev-v2.0.json", SHA256["squad"]
    ),
    "hotpotqa": lambda: hub_file(
        "namlh2004/hotpotqa",
        "7e54db4656209750ff487f6fdf8e39a66dba136b",
        "hotpot_dev_distractor_v1.json",
        SHA256["hotpotqa"],
    ),
    "words": lambda: web_file(
        "https://media.githubusercontent.com/media",
        f"{REPOSITORY}/{COMMIT}/scripts/data/synthetic/json/{_WORDS_FILE}",
        SHA256["words"],
    ),
}


@dataclass(frozen=True)
class Query:
    question: str
    answers: list[str]
    evidence: Sequence[str]  # the paragraphs that answer it
    related: Sequence[str] = ()  # those of the same article, which come first as distractors


class Sources:
    """Reads the `needed` ones. `hashes` and `stand_ins` tell what was read."""

    def __init__(self, files: Sequence[File], needed: Collection[str]) -> None:
        self.essays = ""
        self.words: list[str] = []  # none means made ones
        self.queries: dict[str, list[Query]] = {}
        self.hashes: dict[str, str] = {}
        self.stand_ins: dict[str, str] = {}
        given = group_by(files, _kind)
        unread = files
        for name in (name for name in DOWNLOADS if name in needed):
            # Questions with one paragraph each stand in for HotpotQA's too.
            chosen = given.get(name) or (given.get("squad") if name == "hotpotqa" else None)
            try:
                chosen = chosen or [DOWNLOADS[name]()]
            except SuiteError as error:
                if name != "words":
                    raise
                log.warning(
                    "cwe gets made words past its short list, as the long one is not at hand: %s.", error
                )
                self.hashes[name], self.stand_ins[name] = "made", "made words"
                continue
            self._read(name, chosen)
            unread = [file for file in unread if file not in chosen]
            hashes = [hashlib.sha256(read_bytes(file)).hexdigest() for file in chosen]
            self.hashes[name] = text_hash(" ".join(hashes))
            if hashes != [SHA256[name]]:
                self.stand_ins[name] = " + ".join(file.name for file in chosen)
        self.unread = set(map(str, unread))
        for file in unread:
            log.warning("%s is left out, as none of these tasks and lengths needs it.", file)

    def _read(self, name: str, files: Sequence[File]) -> None:
        if name == "essays":
            self.essays = " ".join(word for file in files for text in _texts(file) for word in text.split())
        elif name == "words":
            self.words = list(dict.fromkeys(word for file in files for word in _words(file)))
        else:
            self.queries[name] = [query for file in files for query in _queries(_rows(file))]
            if name == "hotpotqa" and _kind(files[0]) == "squad":
                # From the other end, so that the two tasks ask different questions.
                self.queries[name] = [
                    Query(q.question, q.answers, q.evidence) for q in self.queries[name][::-1]
                ]
        if not (self.essays if name == "essays" else self.words if name == "words" else self.queries[name]):
            raise SuiteError(f"{files[0]} holds nothing to make RULER's samples of")


def _rows(file: File) -> list[Row]:
    return read_rows(file, [["text", "context"]])


def _kind(file: File) -> str:
    if stem(file) + suffix(file) == _WORDS_FILE:
        return "words"
    if suffix(file) not in ROW_SUFFIXES or (row := _rows(file)[0]).has("text"):
        return "essays"
    if row.has("question") and row.has("context"):
        return "hotpotqa" if isinstance(row.value("context"), list) else "squad"
    if row.has("data"):
        return "squad"
    raise row.error(
        "RULER takes essays ('text'), questions ('context', 'question' and 'answers'), SQuAD, HotpotQA, "
        "or its generator's files under their tasks' names"
    )


def _texts(file: File) -> list[str]:
    return [row.text("text") for row in _rows(file)] if suffix(file) in ROW_SUFFIXES else [read_prose(file)]


def _words(file: File) -> list[str]:
    words = parse_json(read_text(file), file)
    if not isinstance(words, dict) or not all(isinstance(word, str) and word for word in words.values()):
        raise SuiteError(f"{file} should be an object whose values are words")
    return list(words.values())


def _queries(rows: Sequence[Row]) -> list[Query]:
    try:
        if rows[0].has("data"):
            return [
                query for article in rows[0].value("data") for query in _squad_queries(article["paragraphs"])
            ]
        if isinstance(rows[0].value("context"), list):
            return [
                Query(
                    row.text("question"),
                    row.answers(),
                    [f"{t}\n{''.join(s)}" for t, s in row.value("context")],
                )
                for row in rows
            ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise rows[0].error(f"the file is not laid out as SQuAD or HotpotQA is ({error})") from error
    if empty := next((row for row in rows if not row.text("context").strip()), None):
        raise empty.error("'context' is empty, so its question has no answer there")
    articles = group_by(rows, lambda row: row.text("title" if row.has("title") else "context"))
    queries: dict[Row, Query] = {}
    for article in articles.values():
        related = list(dict.fromkeys(row.text("context") for row in article))
        queries |= {
            row: Query(row.text("question"), row.answers(), [row.text("context")], related) for row in article
        }
    return [queries[row] for row in rows]


def _squad_queries(paragraphs: Sequence[dict[str, Any]]) -> list[Query]:
    related = [paragraph["context"] for paragraph in paragraphs]
    return [
        Query(
            entry["question"],
            [answer["text"] for answer in entry["answers"]],
            [paragraph["context"]],
            related,
        )
        for paragraph in paragraphs
        for entry in paragraph["qas"]
        if not entry.get("is_impossible")
    ]
