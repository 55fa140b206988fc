import json

from benches.throughput import main
from tests.support.files import longbench_row, write_rows


def test_throughput_gives_both_engines_the_same_job(checkpoint, tmp_path, capsys):
    for task in ("qasper", "samsum"):
        write_rows(tmp_path / f"{task}.jsonl", [longbench_row()])
    flags = [
        "--model",
        str(checkpoint()),
        "--data",
        str(tmp_path),
        "--prompts",
        "builtin",
        "--max-new-tokens",
        "4",
    ]
    assert main([*flags, "--no-memory", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    ours, peer = report["results"]
    assert (report["equal_outputs"], ours["new_tokens"]) == (2, peer["new_tokens"])
    assert report["speedup"] == peer["seconds"] / ours["seconds"]
