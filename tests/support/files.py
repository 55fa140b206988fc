import json


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_samples(run):
    return [json.loads(line) for file in sorted(run.glob("samples/*.jsonl")) for line in file.open()]


def longbench_row(context="Some text.", answers=("x",), **fields):
    return {
        "input": "Why?",
        "context": context,
        "answers": list(answers),
        "length": 10,
        "all_classes": None,
    } | fields


def m4le_row(bucket=1000, answers=("x",), **fields):
    return {
        "instruction": "Answer.",
        "input": "Why?",
        "answers": list(answers),
        "length_bucket": bucket,
    } | fields


def assert_refused(result, *phrases):
    """Exit status 2, and one message that names the cause."""
    errors = [line for line in result.err.splitlines() if line.startswith("error:")]
    assert (result.status, len(errors), result.out) == (2, 1, ""), result.err
    for phrase in phrases:
        assert str(phrase) in errors[0]
