"""BABILong's tasks and lengths, and its rule for a right answer."""

import re

# The names are those of the authors' files. A "k" is 1,000 of GPT-2's tokens, and 0k has the facts alone.
LENGTHS = ("0k", "1k", "2k", "4k", "8k", "16k", "32k", "64k", "128k", "256k", "512k", "1m", "10m")
TASKS = tuple(f"qa{number}" for number in range(1, 21))
AVERAGED_TASKS = TASKS[:5]  # in the published mean
TASKS_AT_EVERY_LENGTH = TASKS[:10]  # the others are published only at 0k

_TASKS_BY_LABELS = {
    "bathroom bedroom garden hallway kitchen office": "qa1 qa2 qa3 qa4 qa11 qa12 qa13",
    "bill fred jeff mary apple football milk": "qa5",
    "yes no": "qa6 qa9 qa17 qa18",
    "none one two three": "qa7",
    "nothing apple football milk": "qa8",
    "yes no maybe": "qa10",
    "bedroom cinema kitchen office park school": "qa14",
    "cat mouse sheep wolf": "qa15",
    "gray green white yellow": "qa16",
    "n,n n,e n,w s,s s,e s,w e,e e,n e,s w,w w,n w,s": "qa19",
    "bored hungry thirsty tired bedroom garden kitchen": "qa20",
}
# Each task's possible answers.
LABELS = {task: labels.split() for labels, tasks in _TASKS_BY_LABELS.items() for task in tasks.split()}
# The official scorer also means to cut at "Question", but looks for it in lower-case text.
_END_OF_ANSWER = re.compile(r"\.|<context>|<example>")


def target_labels(task: str, target: str) -> list[str]:
    """Only qa8 has several. The comma of qa19 is a part of one label."""
    return target.lower().split(",") if task == "qa8" else [target.lower()]


def is_right(task: str, question: str, output: str, target: str) -> bool:
    """Whether the first sentence names the target, and no other label but those of the question.

    As in the official scorer, a label also counts inside a word, as "no" does in "know".
    """
    answer = _END_OF_ANSWER.split(output.lower(), maxsplit=1)[0]
    named = [label for label in LABELS[task] if label in answer and label not in question.lower()]
    return sorted(named) == sorted(target_labels(task, target))


def has_answered(output: str) -> bool:
    return bool(_END_OF_ANSWER.search(output.lower()))
