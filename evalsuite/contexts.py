"""What `--context` gives a model in place of a prompt's whole context. See docs/prompts.md."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from evalsuite.embedder import load_embedder
from evalsuite.errors import SuiteError, choose
from evalsuite.model import Model
from evalsuite.options import Options
from evalsuite.prompts import Prompt, Prompter
from evalsuite.samples import Record

_WORD = re.compile(r"[\u4e00-\u9fa5]|[^\W\u4e00-\u9fa5]+")  # a Chinese character counts as one
_SENTENCE_END = re.compile(r"[。？！；\n.!?;]\s*")

_PART_WORDS, _PART_OVERRUN, _SUMMARY_BUDGET = 500, 1500, 200  # words, characters and tokens


class Context(ABC):
    """`str` gives its one spelling."""

    @property
    def protocol(self) -> dict[str, object]:
        return {}

    @abstractmethod
    def shorten(self, prompts: Sequence[Prompt], model: Model, options: Options) -> list[str]: ...


class NoContext(Context):
    def __str__(self) -> str:
        return "none"

    def shorten(self, prompts: Sequence[Prompt], model: Model, options: Options) -> list[str]:
        return [""] * len(prompts)


@dataclass(frozen=True)
class Retrieval(Context):
    retriever: str = "bm25"  # or an embedder
    chunk: int = 200
    k: int = 7
    numbered: bool = False  # LongBench v2's way: in the document's order, each with a label

    def __str__(self) -> str:
        return f"retrieve:{self.retriever},chunk={self.chunk},k={self.k}"

    @property
    def protocol(self) -> dict[str, object]:
        return {"retriever": self.retriever, "chunk_words": self.chunk, "top_k": self.k}

    def shorten(self, prompts: Sequence[Prompt], model: Model, options: Options) -> list[str]:
        # Rows that ask about one document come together, and share its index.
        @lru_cache(maxsize=1)
        def indexed(text: str) -> tuple[list[str], Callable[[str], Sequence[float]]]:
            chunks = list(pack_sentences(text, self.chunk))
            return chunks, _bm25(chunks) if self.retriever == "bm25" else _cosine(self.retriever, chunks)

        def retrieved(prompt: Prompt) -> str:
            if not _WORD.search(prompt.context):
                return prompt.context
            chunks, relevance = indexed(prompt.context)
            scores = relevance(prompt.query.strip() or prompt.around[-1])
            best = sorted(range(len(chunks)), key=lambda index: -scores[index])[: self.k]
            if self.numbered:
                return "\n\n".join(f"Retrieved chunk {n}: {chunks[i]}" for n, i in enumerate(sorted(best), 1))
            return "".join(chunks[index] for index in best)

        return list(map(retrieved, prompts))


class Summaries(Context):
    """The model sums up each part by itself, without seeing the question."""

    def __str__(self) -> str:
        return "summarize"

    @property
    def protocol(self) -> dict[str, object]:
        return {"part_words": _PART_WORDS, "summary_tokens": _SUMMARY_BUDGET}

    def shorten(self, prompts: Sequence[Prompt], model: Model, options: Options) -> list[str]:
        prompter = Prompter(model, Options(chat_format=options.chat_format), at_once=True)
        parts = {text: list(even_parts(text)) for text in dict.fromkeys(p.context for p in prompts)}
        distinct = list(dict.fromkeys(part for group in parts.values() for part in group))
        questions = []
        for part in distinct:
            request, cue = (
                ("请用不超过200字概括上文。", "概要：")
                if is_chinese(part)
                else ("Sum up the text above in at most 200 words.", "Summary:")
            )
            record, text = Record(task="summarize", id=""), f"{part}\n\n{request}"
            questions.append(prompter.question(record, text, _SUMMARY_BUDGET, answer_prefix=cue))
        summaries = dict(zip(distinct, model.complete(questions) if questions else [], strict=True))

        def joined(text: str) -> str:
            lines = (f"{n}. {' '.join(summaries[part].split())}" for n, part in enumerate(parts[text], 1))
            return "\n".join(lines) or text

        return [joined(prompt.context) for prompt in prompts]


def parse_context(spec: str | None) -> Context | None:
    """None for the whole context."""
    name, _, settings = ("full" if spec is None else spec).partition(":")
    name = choose("context", name.strip(), ("full", "none", "retrieve", "summarize"))
    if name != "retrieve":
        if settings:
            raise SuiteError(f"--context {name} takes no settings, and has '{settings}'")
        return {"full": None, "none": NoContext(), "summarize": Summaries()}[name]
    parts = [part.strip() for part in settings.split(",") if part.strip()]
    retriever = parts.pop(0) if parts and "=" not in parts[0] else "bm25"
    sizes: dict[str, int] = {}
    for part in parts:
        key, _, value = map(str.strip, part.partition("="))
        key = choose("setting of --context retrieve", key, ("chunk", "k"))
        if key in sizes or not re.fullmatch("[1-9][0-9]{0,8}", value):
            raise SuiteError(f"--context {spec}: give {key} once, as a whole number above 0")
        sizes[key] = int(value)
    retrieval = Retrieval("bm25" if retriever.lower() == "bm25" else retriever)
    return replace(retrieval, chunk=sizes.get("chunk", retrieval.chunk), k=sizes.get("k", retrieval.k))


def is_chinese(text: str) -> bool:
    words = _WORD.findall(text)
    return 2 * sum("\u4e00" <= word <= "\u9fa5" for word in words) > len(words)


def pack_sentences(text: str, most_words: int) -> Iterator[str]:
    """Consecutive chunks of whole sentences. One that is too long makes a chunk by itself."""
    start = end = words = 0
    for next_end in (*(match.end() for match in _SENTENCE_END.finditer(text)), len(text)):
        more = len(_WORD.findall(text, end, next_end))
        if words and more and words + more > most_words:
            yield text[start:end]
            start, words = end, 0
        end, words = next_end, words + more
    yield text[start:]


def even_parts(text: str) -> Iterator[str]:
    """Parts of about 500 words, each ending with a sentence if one ends soon. A shorter text has none."""
    start = 0
    for left in range(len(_WORD.findall(text)) // _PART_WORDS, 0, -1):
        end = start + (len(text) - start) // left
        if sentence_end := _SENTENCE_END.search(text, end, end + _PART_OVERRUN):
            end = sentence_end.end()
        if end > start:
            yield text[start:end]
        start = end


def _bm25(chunks: Sequence[str]) -> Callable[[str], Sequence[float]]:
    import bm25s

    index = bm25s.BM25()
    index.index([_WORD.findall(chunk.lower()) for chunk in chunks], show_progress=False)
    # The library refuses an empty list, and passes over a word that it has not seen.
    return lambda query: list(index.get_scores(_WORD.findall(query.lower()) or ["?"]))


def _cosine(name: str, chunks: Sequence[str]) -> Callable[[str], Sequence[float]]:
    embedder = load_embedder(name)
    vectors = embedder.encode_document(chunks, normalize_embeddings=True)
    return lambda query: list(vectors @ embedder.encode_query(query, normalize_embeddings=True))
