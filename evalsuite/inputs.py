"""Copies of the local files that a run read, kept in its folder under a hash of their content."""

import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from evalsuite.data.files import File, list_files, write_atomically
from evalsuite.errors import SuiteError

FOLDER = "inputs"
MOST_BYTES = 32 << 20  # of one path that the user named


def keep_content(run: Path, files: Mapping[str, bytes]) -> str:
    """`files` are by their relative paths. Returns the folder that holds them, relative to `run`."""
    digests = sorted((name, hashlib.sha256(content).hexdigest()) for name, content in files.items())
    place = f"{FOLDER}/{hashlib.sha256(ascii(digests).encode()).hexdigest()[:16]}"
    for name, content in files.items():
        if not (run / place / name).is_file():
            write_atomically(run / place / name, content)
    return place


def keep_path(run: Path, name: str, is_read: Callable[[File], bool], with_parent: bool) -> str | None:
    """Copies a file, or those of a folder that are read. Returns the copy's path, or None if too large.

    `with_parent` puts a file's copy in a folder that has the name of its own.
    """
    path = Path(os.path.abspath(os.path.expanduser(name)))
    top = path.parent.parent if with_parent and not path.is_dir() else path.parent
    # As the suite spelled them. A pipe, such as the shell's <(...), cannot be read twice.
    found = [Path(str(file)) for file in list_files([name]) if is_read(file)] if path.is_dir() else [path]
    try:
        if not all(file.is_file() for file in found) or sum(f.stat().st_size for f in found) > MOST_BYTES:
            return None
        files = {Path(os.path.relpath(file, top)).as_posix(): file.read_bytes() for file in found}
    except OSError as error:
        raise SuiteError(f"cannot read {error.filename}: {error.strerror}") from error
    return f"{keep_content(run, files)}/{path.relative_to(top).as_posix()}"
