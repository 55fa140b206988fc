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


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def v2_row(context="Some text.", **fields):
    choices = {f"choice_{letter}": f" Not {letter} " for letter in "ABCD"}
    traits = {"domain": "Single-Document QA", "difficulty": "easy", "length": "short"}
    return {"question": "Why?", "answer": "B", "context": context} | choices | traits | fields


def pro_row(task="T3.2 Single-Hop Fact QA", answer=("A",), **fields):
    return {
        "id": task,
        "context": "Some text.",
        "language": "English",
        "token_length": "8k",
        "secondary_task": task,
        "contextual_requirement": "Full",
        "difficulty": "Easy",
        "question_nonthinking": "Why?",
        "question_thinking": "Think: why?",
        "answer": list(answer),
    } | fields


def mrcr_row(poem="Roses are red.", needles=2, **fields):
    texts = ["write a poem", "Violets are blue.", "write a poem", poem, "Prepend x7Q to the 2nd poem."]
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {
        "prompt": json.dumps(turns),
        "answer": "x7Q" + poem,
        "random_string_to_prepend": "x7Q",
        "n_needles": needles,
        "desired_msg_index": 2,
    } | fields


def babilong_row(context=" Ada went to the garden.\n", **fields):
    return {"input": context, "question": "Where is Ada? ", "target": "garden"} | fields


def write_infinitebench(folder, context="Some text."):
    """One row for each task."""
    options = {"options": ["red", "green", "blue", "grey"], "answer": ["blue"]}
    fields = {
        "passkey": {"answer": ["71432"]},
        "number_string": {"answer": ["3000077442"]},
        "kv_retrieval": {"answer": ["c14c-b8ba"]},
        "longbook_sum_eng": {"answer": ["They marry."]},
        "longbook_qa_eng": {"answer": ["money"]},
        "longbook_choice_eng": options,
        "longdialogue_qa_eng": {"answer": ["JANE"]},
        "longbook_qa_chn": {"answer": ["北京"]},
        "code_debug": options,
        "code_run": {"input": "What does func_12(-3) return?", "answer": [-7]},
        "math_calc": {"answer": [[1, 4, 8]]},
        "math_find": {
            "input": "Answer with one number. The second largest number of the list is: ",
            "answer": [88],
        },
    }
    for task, own in fields.items():
        write_rows(folder / f"{task}.jsonl", [{"id": 0, "context": context, "input": "Why?"} | own])
    return folder


def made_items(count=120):
    """Rows of every kind, in which each field can be worked out from the text."""
    for number in range(count):
        colour, code = ("red", "green", "blue", "grey")[number % 4], 7919 * number % 9000 + 1000
        text = f"Box {number} is {colour} and holds code {code}." + " It is shut." * (number % 3)
        yield {"text": text} | worked_out(text)


def worked_out(text):
    _, number, _, colour, _, _, _, code = text.partition(".")[0].split()
    return {
        "label": colour,
        "question": f"What does box {number} hold?",
        "answers": [code],
        "summary": f"box{number} has{number} code{code}",
        "translation": f"Kiste{number} hat{number} den{number} Code{code}",
    }
