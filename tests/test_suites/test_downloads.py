"""Downloads, against a mock hub on loopback."""

import hashlib
import io
import json
import socket
import zipfile

import pyarrow.parquet
import pytest
from huggingface_hub import constants

from evalsuite.data.downloads import hub_file
from evalsuite.errors import SuiteError
from evalsuite.suites import (
    infinitebench_templates,
    longbench,
    longbench_pro,
    longbench_templates,
    longbench_v2,
    m4le_download,
    mrcr,
)
from evalsuite.suites.babilong import templates as babilong_templates
from evalsuite.suites.longbench_tasks import TASKS
from evalsuite.suites.ruler import sources, templates
from tests.support.files import (
    assert_refused,
    babilong_row,
    longbench_row,
    m4le_row,
    mrcr_row,
    pro_row,
    v2_row,
    write_infinitebench,
    write_rows,
)
from tests.support.mock_hub import MockHub

RUN = ("--max-new-tokens", "2", "--json")
FAMILIES = ("niah", "variable_tracking", "common_words_extraction", "freq_words_extraction", "qa")
CARD = "---\nconfigs:\n- config_name: c3\n  data_files:\n  - split: test\n    path: qa/c3_v2.jsonl\n---\n"


def longbench_zip():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for task in TASKS:
            row = json.dumps(longbench_row(answers=["Paragraph 1"], all_classes=["a"])) + "\n"
            archive.writestr(f"data/{task}.jsonl", row)
            archive.writestr(f"data/{task}_e.jsonl", row * 2)
    return content.getvalue()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with MockHub(longbench.REVISION) as hub:
        hub.files["data.zip"] = longbench_zip()
        hub.files["dataset2prompt.json"] = json.dumps(dict.fromkeys(TASKS, "Served: {context}")).encode()
        monkeypatch.setattr(longbench, "SHA256", hashlib.sha256(hub.files["data.zip"]).hexdigest())
        monkeypatch.setattr(
            longbench_templates, "SHA256", hashlib.sha256(hub.files["dataset2prompt.json"]).hexdigest()
        )
        hub.take_over(monkeypatch, tmp_path / "hub")
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setenv("LONGSCORE_GITHUB_ENDPOINT", hub.url)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client waits between retries
        yield hub
        hub.shutdown()


@pytest.fixture
def m4le_hub(hub):
    hub.commit = m4le_download.REVISION
    hub.files["README.md"] = CARD.encode()
    hub.files["qa/c3_v2.jsonl"] = json.dumps(m4le_row()).encode()
    hub.files["summarization/clts.jsonl"] = json.dumps(m4le_row(2000)).encode()
    return hub


@pytest.fixture
def unplug(monkeypatch):
    """Returns the list in which attempts to open a socket are noted."""

    def start():
        attempts = []

        def refuse(*arguments, **keywords):
            attempts.append(arguments)
            raise OSError("no network")

        monkeypatch.setattr(socket.socket, "connect", refuse)
        monkeypatch.setattr(socket, "getaddrinfo", refuse)
        return attempts

    return start


@pytest.mark.parametrize(("suite", "tasks", "rows"), [("longbench", 21, 1), ("longbench-e", 13, 2)])
def test_a_suite_with_no_data_downloads_it(hub, evaluate, suite, tasks, rows):
    overall = evaluate("--suite", suite, *RUN).rows["overall", None]
    assert (len(overall["tasks"]), overall["n"], overall["partial"]) == (tasks, tasks * rows, False)
    assert "Served: Some text." in evaluate("--suite", suite, "--tasks", "lcc", "--show-prompt").out


def test_staged_longbench_opens_no_socket(hub, evalsuite, evaluate, unplug):
    assert evalsuite("download", "longbench").status == 0
    attempts = unplug()
    assert evaluate("--suite", "longbench", "--rouge", "rouge-score", *RUN).rows["overall", None]["n"] == 21
    assert attempts == []


def test_staged_m4le_opens_no_socket(m4le_hub, evalsuite, evaluate, unplug):
    # The card gives the path of one task, and the list of files that of the other.
    assert evalsuite("download", "--suite", "m4le", "--tasks", "c3,clts+").status == 0
    attempts = unplug()
    result = evaluate("--suite", "m4le", "--tasks", "c3,clts+", *RUN)
    assert {("c3", 1000), ("clts+", 2000)} <= result.rows.keys()
    assert m4le_download.REVISION in result.out
    assert attempts == []


def test_m4le_names_a_task_that_the_hub_lacks(m4le_hub, evalsuite):
    assert_refused(evalsuite("download", "m4le", "--tasks", "c3,wow"), "no file for wow")


@pytest.mark.parametrize(("fault", "cause"), [("cut_off", "cannot download"), ("corrupt", "sha256")])
@pytest.mark.parametrize("file", ["data.zip", "dataset2prompt.json"])
def test_a_bad_download_is_refused_and_the_next_run_mends_it(hub, evalsuite, evaluate, file, fault, cause):
    if file != "data.zip":
        assert evaluate("--suite", "longbench", "--prompts", "builtin", "--show-prompt").status == 0
    setattr(hub, fault, True)
    assert_refused(evalsuite("download", "longbench"), file, cause)
    setattr(hub, fault, False)
    assert evaluate("--suite", "longbench", "--tasks", "lcc", *RUN).status == 0


def test_a_blob_that_is_named_by_another_hash_is_good(hub, tmp_path):
    """As a download through Xet leaves it: the repository's blob links to one in a shared store."""
    blob = hub_file(longbench.DATASET, longbench.REVISION, "data.zip").resolve()
    shared = blob.rename(tmp_path / "hub" / ("ab" * 32))
    blob.symlink_to(shared)
    for pinned in (None, longbench.SHA256):
        found = hub_file(longbench.DATASET, longbench.REVISION, "data.zip", pinned)
        assert (found.resolve(), found.read_bytes()) == (shared, hub.files["data.zip"])


@pytest.mark.parametrize(("offline", "cause"), [(False, "--data"), (True, "cannot download")])
def test_a_file_that_fails_its_pinned_hash_stays_in_the_cache(hub, monkeypatch, offline, cause):
    cached = hub_file(longbench.DATASET, longbench.REVISION, "data.zip")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(SuiteError, match=cause):
        hub_file(longbench.DATASET, longbench.REVISION, "data.zip", "0" * 64)
    assert cached.read_bytes() == hub.files["data.zip"]


@pytest.mark.parametrize("file", ["data.zip", "dataset2prompt.json"])
def test_a_404_is_refused(hub, evaluate, file):
    del hub.files[file]
    assert_refused(evaluate("--suite", "longbench", *RUN), file, "404")


def test_local_data_without_the_templates_runs_on_ours_and_says_so(hub, evaluate, tmp_path):
    del hub.files["dataset2prompt.json"]
    result = evaluate(
        "--suite", "longbench", "--data", write_rows(tmp_path / "lcc.jsonl", [longbench_row()]), *RUN
    )
    assert result.rows["lcc", None]["comparable"] is False
    assert "builtin templates, scores are not comparable" in result.err


def parquet(rows):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content)
    return content.getvalue()


@pytest.fixture
def newer_hub(hub, monkeypatch, checkpoint, tmp_path):
    """The later suites' files, each with its pinned hash replaced by that of the made content."""

    def serve(path, content, hashes=None, name=None):
        hub.files[path] = content if isinstance(content, bytes) else json.dumps(content).encode()
        if hashes:
            monkeypatch.setitem(hashes, name or path, hashlib.sha256(hub.files[path]).hexdigest())

    serve("data.json", [v2_row()], vars(longbench_v2), "SHA256")
    for name in longbench_v2.TEMPLATE_SHA256:
        serve(f"prompts/{name}.txt", b"Served: $DOC$", longbench_v2.TEMPLATE_SHA256, name)
    serve("longbench_pro.json", [pro_row(context="Served")], vars(longbench_pro), "SHA256")
    serve("passkey.jsonl", (write_infinitebench(tmp_path / "made") / "passkey.jsonl").read_bytes())
    script = b"yarn_mistral_templates = {'passkey': 'Served: {context}'}"
    serve("src/prompt.py", script, vars(infinitebench_templates), "SHA256")
    for part in "01":
        serve(f"2needle/2needle_{part}.parquet", parquet([mrcr_row(f"Served {part}")]), mrcr.SHA256)
    serve("tokenizer.json", (checkpoint() / "tokenizer.json").read_bytes())
    serve("data/qa11/0k.json", [babilong_row()])
    script = (
        b"TASK_TEMPLATE = '{a}'\nUSER_TEMPLATE = '{context}'\nDEFAULT_PROMPTS = {'qa11': {'a': 'Served'}}"
    )
    serve("babilong/prompts.py", script, vars(babilong_templates), "SHA256")
    families = {name: {"template": "Served: {context}", "answer_prefix": ""} for name in FAMILIES}
    serve("constants.py", f"TASKS = {families}".encode(), templates.SHA256)
    serve("niah.py", b"needle = '{value}'\nhaystack = f()\nif x: haystack = 'Noise.'", templates.SHA256)
    serve("essays.parquet", parquet([{"text": "An essay."}]), sources.SHA256, "essays")
    paragraphs = [{"context": text, "qas": [{"question": "?", "answers": [{"text": text}]}]} for text in "ab"]
    serve("dev-v2.0.json", {"data": [{"paragraphs": paragraphs}]}, sources.SHA256, "squad")
    rows = [{"question": "?", "answer": text, "context": [[text, ["."]]]} for text in "ab"]
    serve("hotpot_dev_distractor_v1.json", rows, sources.SHA256, "hotpotqa")
    return hub


@pytest.mark.parametrize(
    ("suite", "tasks"),
    [
        ("longbench-v2", "single-doc-qa"),
        ("longbench-pro", "t3.2"),
        ("infinitebench", "passkey"),
        ("mrcr", "2needle"),
        ("babilong", "qa11"),
        ("ruler", "niah_single_2,qa_1,qa_2"),
    ],
)
def test_the_later_suites_are_staged_and_then_need_no_network(
    newer_hub, evalsuite, evaluate, unplug, suite, tasks
):
    assert evalsuite("download", suite, "--tasks", tasks).status == 0
    attempts = unplug()
    run = evaluate(
        "--suite", suite, "--tasks", tasks, "--show-prompt", *["--lengths", "300"] * (suite == "ruler")
    )
    assert (run.status, attempts, run.out.count("Served")) == (0, [], len(tasks.split(",")))
    assert "stand ins: {'" not in run.out
