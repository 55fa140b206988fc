"""Takes methods out of a run folder.

Each step replaces or deletes one whole file, and after any of them the folder is a run that is at worst
unfinished. The manifest, which binds a method's name to its source, goes last. So a removal that was killed
can be repeated, and until then no other method can take the name.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from evalsuite.data.files import read_bytes, read_text, write_atomically
from evalsuite.errors import SuiteError
from evalsuite.sameness import Spellings
from evalsuite.samples import Arm
from evalsuite.store import RunFolder

Names: TypeAlias = Collection[tuple[str, str]]  # of a model and a method


def spellings_of(folder: RunFolder, methods: Collection[str], models: Collection[str] | None) -> Names:
    """All the names under which the folder has these methods on these models, by default on any."""
    stored = folder.manifest()["models"]
    spellings = Spellings(stored)
    names = [(name, spec) for name, settings in stored.items() for spec in settings.get("methods", ())]
    firsts = {name: spellings.first(Arm(*name, None)) for name in names}
    first_models = {spellings.first_names.get(name) for name in models or stored}
    chosen = {first for (_, spec), first in firsts.items() if spec in methods and first.model in first_models}
    return {name for name, first in firsts.items() if first in chosen}


def remove_samples(folder: RunFolder, names: Names) -> None:
    for file in folder.sample_files():
        lines = read_bytes(file).splitlines(keepends=True)
        kept = [line for line in lines if _name_in(line) not in names]
        if not kept:
            delete(file)
        elif len(kept) < len(lines):
            write_atomically(file, b"".join(kept))


def _name_in(line: bytes) -> tuple[str, str] | None:
    with suppress(ValueError, RecursionError):  # a damaged line stays as it is
        values = json.loads(line)
        return values["model"], values["scaling"]
    return None


def remove_settings(folder: RunFolder, names: Names) -> None:
    """From the declarations, and then from the manifest."""
    manifest = folder.manifest()
    # It may have lost what two processes added at once, and is about to be the only record of the methods.
    folder.write_manifest(manifest)
    emptied = _drop_methods(manifest, names)
    for file in folder.declaration_files():
        _rewrite_declaration(folder, file, names, emptied)
    folder.write_manifest(manifest)


def _drop_methods(settings: dict[str, Any], names: Names) -> list[str]:
    """Drops the models that are left with none, and returns those."""
    emptied = []
    for model, spec in names:
        stored = settings["models"].get(model, {})
        stored.get("cuts_prompts", {}).pop(spec, None)
        if stored.get("methods", {}).pop(spec, None) and not stored["methods"]:
            emptied.append(model)
            del settings["models"][model]
    return emptied


def _rewrite_declaration(folder: RunFolder, file: Path, names: Names, emptied: Collection[str]) -> None:
    old, new = json.loads(text := read_text(file)), json.loads(text)
    own = {spec for model, spec in names if model in old["settings"]["models"]}
    _drop_methods(new["settings"], names)
    new["arms"] = [arm for arm in old["arms"] if (arm[0], arm[1]) not in names]
    if "models" in old:
        new["models"] = [model for model in old["models"] if model not in emptied]
    if new == old:
        return
    stops = folder.path / "stops" / file.name
    if new["settings"]["models"]:
        # Its name is a hash of its content, so it becomes another file, and takes its stops along.
        target = folder.declaration_file(content := json.dumps(new).encode())
        if stops.is_file():
            rows = [row for row in json.loads(read_text(stops)) if row[0] not in own]
            write_atomically(stops.with_name(target.name), json.dumps(rows).encode())
        write_atomically(target, content)
    delete(stops)  # first, or they might outlast it, and pass for those of the same command later
    delete(file)


def delete(file: Path) -> None:
    try:
        file.unlink(missing_ok=True)
    except OSError as error:
        raise SuiteError(f"cannot delete {file}: {error.strerror}") from error
