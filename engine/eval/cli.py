"""`python -m engine.eval`."""

import sys
from collections.abc import Sequence

from engine.errors import InputError, NumericalError, ProcessLost
from engine.eval.flags import read_flags
from engine.eval.start import sweep_to_run
from engine.eval.wording import Wording
from engine.parallel.torchrun import torchrun_place
from evalsuite.terminal import console, run_command

INCOMPLETE = 1  # the exit status when samples failed, or a process was lost


def main(arguments: Sequence[str] | None = None, prog: str = "python -m engine.eval") -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if (place := torchrun_place()) and place[0] > 0:
        from engine.parallel.worker import serve

        return 0 if {"-h", "--help"} & set(arguments) else serve("env://", *place)
    wording = Wording(in_python=False)
    return run_command(
        lambda: _command(arguments, prog, wording), InputError, NumericalError, wording=wording
    )


def _command(arguments: Sequence[str], prog: str, wording: Wording) -> int:
    wording.settings = settings = read_flags(arguments, prog)
    if not (sweep := sweep_to_run(settings)):
        return 0
    from engine.eval.run import print_runs, run_sweep

    status = console(sys.stderr)
    try:
        runs = run_sweep(sweep, status)
    except ProcessLost as error:
        status.print(f"error: {error}.", *error.__notes__, soft_wrap=True)
        return INCOMPLETE
    print_runs(runs, bool(settings.json))
    if settings.shard:
        status.print(f"That is this shard's part. For all of them: longscore report {settings.out}")
    records = [record for run in runs for record in run.records if record.has_run]
    if failed := sum(bool(record.error) for record in records):
        retry = " The same command retries them." if settings.out else ""
        status.print(f"error: {failed:,} of {len(records):,} samples failed.{retry}")
        return INCOMPLETE
    return 0
