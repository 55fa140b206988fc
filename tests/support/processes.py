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


def suspended_at_work(process):
    """One of Ray's workers, halted while it holds samples. Between two shares of work it holds none."""
    while process.poll() is None:
        for worker in descendants(process, "Worker.run"):
            worker.suspend()
            while worker.status() != psutil.STATUS_STOPPED:
                time.sleep(0.001)
            if "Worker.run" in " ".join(worker.cmdline()):
                return worker
            worker.resume()
    raise AssertionError("the run ended before a worker was caught at work")


def local_addresses(process):
    """Those that the sockets of its descendants are bound to."""
    found = set()
    for each in descendants(process):
        with suppress(psutil.NoSuchProcess):
            found |= {socket.laddr.ip.removeprefix("::ffff:") for socket in each.net_connections()}
    return found


def stored_lines(run):
    return sum(file.read_bytes().count(b"\n") for file in run.glob("samples/*.jsonl"))


def wait_for_lines(process, run, count):
    deadline = time.monotonic() + 240
    while stored_lines(run) < count:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)
