"""The flags of `build`, and its steps in order."""

import argparse
import filecmp
import json
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from evalsuite.build.builder import Builder, Settings, count_words
from evalsuite.build.items import FIELDS, read_pool
from evalsuite.build.writer import Ids
from evalsuite.data.downloads import hub_file
from evalsuite.data.limits import check_samples
from evalsuite.data.rows import HUB_PREFIX
from evalsuite.errors import SuiteError, choose, first_line
from evalsuite.options import Options, count, parse_fields
from evalsuite.suites.built import ABILITIES
from evalsuite.word_cache import WordCache, tokenizer_from_file

_LONGEST = 1 << 20


def add_build_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The tasks are the abilities: {', '.join(ABILITIES)}."
    add = parser.add_argument
    add("--data", nargs="+", required=True, metavar="PATH", help="files of items, or hf:ID[:CONFIG[:SPLIT]]")
    add("--out", required=True, metavar="DIR", help="gets one file for each ability")
    add(
        "--lengths",
        nargs="+",
        default=["1k,2k,4k"],
        metavar="1k,2k",
        help="up to 1m (default: 1k,2k,4k)",
    )
    add(
        "--tokenizer", metavar="ID_OR_DIR", help="lengths count its tokens (k = 1,024), not words (k = 1,000)"
    )
    add("--samples", type=count, default=100, metavar="N", help="at each length (default: 100)")
    add(
        "--depths",
        nargs="+",
        default=["0.5,0,1,0.25,0.75"],
        metavar="0,0.5,1",
        help="of the evidence, used in turn",
    )
    add("--repeat", action="store_true", help="let filler items repeat, where the pool is too small")
    add("--translations", metavar="PATH", help="the items' translations, paired by 'id' or else by order")
    add("--fields", nargs="+", default=[], metavar="text=NAME", help=f"your names for {', '.join(FIELDS)}")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--data-revision", metavar="R", help="another revision of the data on the hub")


def run_build(flags: argparse.Namespace) -> None:
    options = Options.from_flags(flags)
    abilities = dict.fromkeys(choose("ability", name, ABILITIES) for name in options.tasks or ABILITIES)
    lengths = options.length_values(1024 if flags.tokenizer else 1000)
    depths = _depths(flags.depths)
    check_samples(flags.samples, "--samples")
    if lengths[-1] > _LONGEST:
        raise SuiteError(f"--lengths go up to {_LONGEST}, not {lengths[-1]}")
    sources = [*flags.data, *filter(None, [flags.translations])]
    if flags.data_revision and not any(source.startswith(HUB_PREFIX) for source in sources):
        raise SuiteError(f"--data-revision applies to data on the hub, and {sources[0]} is local")
    pool = read_pool(flags.data, parse_fields(flags.fields, FIELDS), flags.translations, flags.data_revision)
    unit, counter = ("tokens", _token_counter(flags.tokenizer)) if flags.tokenizer else ("words", count_words)
    settings = Settings(unit, counter, depths, flags.seed, flags.repeat)
    ids = Ids(pool, flags.seed)
    builders = [Builder(pool, ability, ids, settings) for ability in abilities]
    _check_lengths(builders, lengths, flags.samples, settings)
    out = Path(flags.out).expanduser()
    try:
        files = _write(builders, lengths, flags.samples, out)
    except OSError as error:
        raise SuiteError(f"cannot write into {out}: {error.strerror}") from error
    language = "Chinese" if pool.chinese else "English"
    listed = ", ".join(map(str, lengths))
    print(f"{len(pool.items):,} items, asked about in {language}.")
    print(f"{flags.samples:,} samples for each task at each of {listed} {unit}:")
    print(*files, f"Run them with: longscore eval --suite built --data {flags.out}", sep="\n")


def _check_lengths(
    builders: Sequence[Builder], lengths: Sequence[int], samples: int, settings: Settings
) -> None:
    """Names the task with the tightest bound, so that the figure holds for all."""
    least, task = max((builder.shortest(samples, lengths[0]), builder.task) for builder in builders)
    if least > lengths[0]:
        raise SuiteError(f"{task} needs at least {least} {settings.unit}, not {lengths[0]}")
    most, task = min((builder.longest(samples, lengths[-1]), builder.task) for builder in builders)
    if most < lengths[-1]:
        other_fix = (
            "leave it out with --tasks, as it cannot repeat" if settings.repeat else "let filler --repeat"
        )
        raise SuiteError(
            f"the pool is too small for {task} at {lengths[-1]} {settings.unit}: it fills {most}. "
            f"Add items, ask for shorter --lengths, or {other_fix}"
        )


def _write(builders: Sequence[Builder], lengths: Sequence[int], samples: int, out: Path) -> list[Path]:
    """All of the files or none, and never over another file."""
    out.mkdir(parents=True, exist_ok=True)
    files = [out / f"{builder.task}.jsonl" for builder in builders]
    with tempfile.TemporaryDirectory(dir=out, prefix=".") as scratch:
        for builder, file in zip(builders, files, strict=True):
            with Path(scratch, file.name).open("w", encoding="utf-8", newline="\n") as stream:
                rows = (builder.row(index, length) for length in lengths for index in range(samples))
                stream.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            if file.exists() and not filecmp.cmp(file, stream.name, shallow=False):
                raise SuiteError(f"{file} holds other samples; remove it, or name another --out")
        for file in files:
            Path(scratch, file.name).replace(file)
    return files


def _depths(parts: Sequence[str]) -> list[float]:
    texts = ",".join(parts).replace(",", " ").split()
    if not texts or not all(re.fullmatch(r"0?\.[0-9]+|0|1(\.0*)?", text) for text in texts):
        raise SuiteError(f"--depths takes numbers from 0 to 1, such as 0,0.5,1, not '{' '.join(parts)}'")
    return list(map(float, texts))


def _token_counter(name: str) -> Callable[[str], int]:
    path = Path(name).expanduser()
    if not path.exists():
        try:
            path = hub_file(name, "main", "tokenizer.json", repo_type="model")
        except SuiteError as error:
            cause = first_line(error.__cause__ or error)
            raise SuiteError(
                f"--tokenizer {name} is no file or folder, and not on the hub: {cause}"
            ) from error
    return WordCache(tokenizer_from_file(path / "tokenizer.json" if path.is_dir() else path)).count
