"""`--endpoint`, against `transformers serve` on loopback."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.files import read_samples, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("only_loopback")]


@pytest.fixture
def transformers_serve(checkpoint):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "transformers.cli.transformers",
        "serve",
        checkpoint(),
        "--device",
        "cpu",
    ]
    quiet = os.environ | {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], env=quiet) as process:
        own = psutil.Process(process.pid)
        try:
            deadline = time.monotonic() + 240
            while not any(each.status == "LISTEN" for each in own.net_connections()):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            for each in [*own.children(recursive=True), own]:
                each.kill()


def test_a_real_server_gives_the_local_engines_outputs(evaluate, checkpoint, transformers_serve):
    texts = ["What is it?", " Two\nlines ", "中文", "Some more words here."]
    write_rows(Path("rows.jsonl"), [{"context": text, "answers": ["x"]} for text in texts])
    flags = [
        "--suite",
        "custom",
        "--data",
        "rows.jsonl",
        "--template",
        "{context}",
        "--metric",
        "exact",
        "--max-new-tokens",
        12,
    ]
    remote = [*flags, "--endpoint", transformers_serve, "--trained-length", 128]
    assert evaluate(*flags, "--dtype", "float32", "--out", "local").status == 0
    assert evaluate(*remote, "--out", "run").status == 0
    local = read_samples(Path("local"))
    assert len({sample["pred"] for sample in local}) > 1
    served = {sample["id"]: sample for sample in read_samples(Path("run"))}
    for sample in local:
        ours = served[sample["id"]]
        assert ours["served_prompt_tokens"] == ours["prompt_tokens"] == sample["prompt_tokens"]
        for name in ("pred", "output_tokens", "stop_reason"):
            assert ours[name] == sample[name]
    wrong = evaluate(*remote, "--model", "other", "--tokenizer", checkpoint())
    assert wrong.status == 2
    assert "requested 'other'" in wrong.err
    write_rows(Path("rows.jsonl"), [{"context": text, "answers": ["x"]} for text in ("x" * 3000, "short")])
    assert "1 of 2 samples failed" in evaluate(*remote).err
