"""Text embeddings, by sentence-transformers. It is the extra `embed`, and brings torch with it."""

import functools
from typing import Any

from evalsuite.errors import SuiteError, first_line


@functools.lru_cache(maxsize=1)
def load_embedder(name: str) -> Any:
    """A SentenceTransformer, from a hub id or a folder."""
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise SuiteError(f"the embedder {name} needs a library: pip install sentence-transformers") from error
    try:
        return SentenceTransformer(name)
    except Exception as error:  # the hub's errors and the library's share no base class
        raise SuiteError(f"cannot load the embedder {name}: {first_line(error)}") from error
