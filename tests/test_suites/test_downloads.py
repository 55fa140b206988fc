"""Downloads, against a mock hub on loopback."""

import hashlib
import io
import json
import socket
import zipfile

import pytest
from huggingface_hub import constants, hf_api

from evalsuite.suites import longbench, longbench_templates, m4le_download
from evalsuite.suites.longbench_tasks import TASKS
from tests.support.files import assert_refused, longbench_row, m4le_row, write_rows
from tests.support.mock_hub import MockHub

RUN = ("--max-new-tokens", "2", "--json")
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
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setenv("LONGSCORE_GITHUB_ENDPOINT", hub.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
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
def test_a_bad_download_is_refused_and_not_kept(hub, evalsuite, evaluate, file, fault, cause):
    if file != "data.zip":
        assert evaluate("--suite", "longbench", "--prompts", "builtin", "--show-prompt").status == 0
    setattr(hub, fault, True)
    assert_refused(evalsuite("download", "longbench"), file, cause)
    setattr(hub, fault, False)
    assert evaluate("--suite", "longbench", "--tasks", "lcc", *RUN).status == 0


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
