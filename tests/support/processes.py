"""`python -m engine.eval` in a process of its own, to be watched and killed."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def started(*flags, launcher=()):
    # A shell's background job ignores SIGINT, and would hand that down.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    command = [sys.executable, *launcher, "-m", "engine.eval", *map(str, flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in (process, *descendants(process)):
                    each.kill()


def descendants(process, word=""):
    found = []
    for each in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [each] * (word in " ".join(each.cmdline()))
    return found


def stored_lines(run):
    return sum(file.read_bytes().count(b"\n") for file in run.glob("samples/*.jsonl"))


def wait_for_lines(process, run, count):
    deadline = time.monotonic() + 240
    while stored_lines(run) < count:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)
