"""`--endpoint`, against a mock that listens on loopback."""

import json
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
import transformers

from engine import Generate, InputError, Score
from engine.clients.endpoint import Endpoint
from engine.clients.served_info import ServedInfo
from tests.support.files import longbench_row, m4le_row, read_samples, write_rows
from tests.support.mock_server import KEY, completion, failure, serving

CUSTOM = ("--suite", "custom", "--data", "rows.jsonl", "--template", "{context}", "--metric", "exact")
COSTS = {"seconds", "cache_bytes", "kept_bytes", "peak_bytes", "entries_read", "density", "chunk_size"}


@pytest.fixture
def server(only_loopback):
    with serving() as server:
        yield server


@pytest.fixture
def served(evaluate, checkpoint, server):
    """Runs the model `remote` into `run`. Its default suite is three rows, whose prompts are a, b and c."""
    write_rows(Path("rows.jsonl"), [{"_id": id, "context": id, "answers": ["some code"]} for id in "abc"])

    def command(*flags, url=server.url, out=("--out", "run")):
        if "--suite" not in flags:
            flags += CUSTOM
        model = ("--model", "remote", "--tokenizer", checkpoint(), "--trained-length", 2000)
        return evaluate("--endpoint", url, *model, *out, *flags)

    return command


def samples():
    return {sample["id"]: sample for sample in read_samples(Path("run"))}


@pytest.mark.slow
def test_a_served_run_is_shown_without_its_server_and_run_again_only_by_consent(served, server, longscore):
    assert served("--system", "Be brief.").status == 0
    asked = len(server.received)
    assert "[system]\nBe brief.\n[user]\nb\n--- end" in longscore("show", "run", "--id", "b").out
    assert f"pass --endpoint {server.url}" in longscore("rerun", "run", "--out", "again").err
    assert len(server.received) == asked
    assert (
        "3 had the same result" in longscore("rerun", "run", "--out", "again", "--endpoint", server.url).err
    )
    assert not any(KEY in file.read_text() for file in Path("run").rglob("*.*"))


def only_for(prompt, answer):
    return lambda text: answer if text == prompt else completion()


def stored_text():
    return "".join(file.read_text() for file in Path("run").rglob("*") if file.is_file())


def test_it_sends_plain_messages_and_records_only_what_was_measured(served, server):
    server.answer = lambda text: completion(usage={"prompt_tokens": 9, "completion_tokens": 3})
    done = served("--max-new-tokens", 5, "--json")
    assert (done.status, done.rows["overall", None]["score"]) == (0, 100)
    fields = {"model": "remote", "max_completion_tokens": 5, "temperature": 0}
    assert sorted(server.samples, key=str) == [
        {"messages": [{"role": "user", "content": text}], **fields} for text in "abc"
    ]
    assert server.keys == {f"Bearer {KEY}"}
    sample = samples()["a"]
    assert (sample["served_prompt_tokens"], sample["output_tokens"]) == (9, 3)
    assert sample["served_model"] == "remote-2026"
    assert not COSTS & sample.keys()
    assert json.loads(done.out)["models"]["remote"]["protocol"]["chat_format"] == "server"
    assert KEY not in done.out + done.err + stored_text()


def test_counts_that_a_server_leaves_out_stay_unknown(served):
    assert served().status == 0
    assert not {"output_tokens", "served_prompt_tokens"} & samples()["a"].keys()


def test_a_failed_sample_is_retried_and_a_finished_one_is_not(served, server):
    server.answer = only_for("b", failure(400, "This model's maximum context length is 5 tokens."))
    assert served().status == 1
    errors = {id: sample.get("error") for id, sample in samples().items()}
    assert errors == {
        "a": None,
        "b": "NoAnswer: status 400: This model's maximum context length is 5 tokens",
        "c": None,
    }
    server.answer, server.received = lambda text: completion(), []
    assert served().status == 0
    assert [body["messages"][0]["content"] for body in server.samples] == ["b"]
    server.received = []
    assert (served().status, server.received) == (0, [])


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (completion(None, refusal="I cannot"), "the model refused: I cannot"),
        (completion(None), "content is null"),
        (completion("some", "content_filter"), 'finish_reason "content_filter"'),
        ((200, {"choices": []}), "not a chat completion"),
        (failure(500, "out of memory"), "status 500: out of memory"),
        (failure(403, f"{KEY} may not ask that"), "status 403: [key] may not"),
    ],
)
def test_one_sample_fails_alone(served, server, answer, cause):
    server.answer = only_for("b", answer)
    done = served()
    assert done.status == 1
    assert cause in samples()["b"]["error"]
    assert [samples()[id].get("score") for id in "abc"] == [100, None, 100]
    assert KEY not in done.out + done.err + stored_text()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (failure(401, f"Wrong key: {KEY[:-3]}, or sk-te***ghij"), "Check the key in OPENAI_API_KEY"),
        ((401, json.dumps({"header": f"Bearer {KEY}"}).replace("/", r"\/")), "status 401"),
        (failure(404, "no such model"), "Check the model's name"),
        ((400, {"detail": "Server is pinned to 'other'"}), "pinned to 'other'"),
        ((200, "<html>Welcome</html>"), "not a chat completion: <html>"),
        ((307, "", ("Location", "/elsewhere")), "status 307"),
    ],
)
def test_a_wrong_key_name_or_url_stops_the_run_at_once(served, server, answer, cause):
    server.answer = lambda text: answer
    done = served()
    assert (done.status, len(server.received), Path("run").exists()) == (2, 1, False)
    assert cause in done.err
    assert not [part for part in ("0123456789", "abcdefg", "ghij") if part in done.out + done.err]


def test_a_port_where_nothing_listens(served, monkeypatch):
    monkeypatch.setattr("engine.clients.endpoint.PROBE_RETRIES", 0)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = served(url=f"http://127.0.0.1:{unused.getsockname()[1]}/v1")
    assert done.status == 1
    assert "does not answer for remote (Connection error" in done.err


def test_a_field_that_the_server_rejects_stops_the_run(served, server):
    def answer(text):
        return (
            failure(422, "unexpected field") if "repetition_penalty" in server.received[-1] else completion()
        )

    server.answer = answer
    done = served("--repetition-penalty", 1.1, "--concurrency", 1)
    assert (done.status, len(server.samples)) == (2, 1)
    assert "status 422: unexpected field" in done.err


def test_a_rate_limit_is_waited_out(served, server):
    refusals = [failure(429, "slow down")] * 4
    server.answer = lambda text: refusals.pop() if text == "a" and refusals else completion()
    assert (served().status, len(server.samples)) == (0, 7)


def test_a_server_that_goes_down_stops_the_run_and_keeps_its_answers(served, server):
    server.answer = lambda text: completion() if len(server.samples) < 2 else failure(503, "down")
    done = served("--concurrency", 1)
    assert (done.status, list(samples())) == (1, ["a"])
    assert "run the same command to go on" in done.err
    assert (served().status, list(samples())) == (1, ["a"])  # as it is still down


def test_concurrency_is_reached_and_not_passed(served, server):
    write_rows(Path("rows.jsonl"), [{"context": str(n), "answers": ["x"]} for n in range(9)])
    inside, counts, together = set(), [], threading.Barrier(3, timeout=20)

    def answer(text):
        if text.isdigit():
            inside.add(text)
            together.wait()
            time.sleep(0.03)  # in which a fourth would arrive
            counts.append(len(inside))
            inside.remove(text)
        return completion()

    server.answer = answer
    assert (served("--concurrency", 3).status, max(counts)) == (0, 3)


def test_ctrl_c_does_not_wait_for_the_server(served, server):
    released, answered = threading.Event(), []

    def answer(text):
        if text == "b":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            released.wait(30)
            answered.append(text)
        return completion()

    server.answer = answer
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        assert (served("--concurrency", 1).status, answered) == (130, [])
    finally:
        signal.signal(signal.SIGINT, previous)
        released.set()
    assert (list(samples()), len(server.samples)) == (["a"], 2)


HIDDEN_THOUGHT = {"completion_tokens_details": {"reasoning_tokens": 5}}


@pytest.mark.parametrize("flags", [(), ("--thinking", 50)])
def test_a_thought_is_never_the_answer(served, server, flags):
    cases = [
        (completion("\n\nno", reasoning_content="some code"), "no", "<think>some code</think>\n\nno"),
        (completion("no", reasoning="some code"), "no", "<think>some code</think>no"),
        (completion("<think>some code</think>\nno"), "no", "<think>some code</think>\nno"),
        (completion("some code</think>no"), "no", "some code</think>no"),
        (completion(None, "length", reasoning="some code"), "", "<think>some code"),
        (completion("<think>some code", "length"), "", "<think>some code"),
        (completion("", "length", HIDDEN_THOUGHT), "", None),
    ]
    rows = [{"context": str(n), "answers": ["some code"]} for n in range(len(cases))]
    write_rows(Path("rows.jsonl"), rows)
    server.answer = lambda text: cases[int(text)][0] if text.isdigit() else completion()
    done = served("--max-new-tokens", 7, *flags)
    for n, (_, pred, whole) in enumerate(cases):
        sample = samples()[str(n)]
        assert (sample["pred"], sample.get("raw_output"), sample["score"]) == (pred, whole, 0)
        assert sample.get("unfinished_thought", False) == (not pred)
    assert {body["max_completion_tokens"] for body in server.samples} == {57 if flags else 7}
    assert "end inside a thought" in done.err


def test_stop_strings_cut_the_answer_and_not_the_thought(served, server):
    server.answer = lambda text: completion("<think>a;b</think>some code; more. And")
    assert served("--stop", ".", ";").status == 0
    assert (samples()["a"]["pred"], samples()["a"]["stop_reason"]) == ("some code", "stop_string")


def test_a_server_that_cuts_prompts_or_ignores_the_budget_gets_a_warning(served, server):
    write_rows(Path("rows.jsonl"), [{"context": "x" * 1000, "answers": ["x"]}])
    server.answer = lambda text: completion(usage={"prompt_tokens": 500, "completion_tokens": 6})
    err = served("--max-new-tokens", 5).err
    assert "or it cuts prompts" in err
    assert "pass their budget" in err


def test_truncate_keeps_both_ends_and_an_uncut_prompt_is_sent_once(served, server):
    text = "".join(f"{n:03} " for n in range(100))
    write_rows(Path("rows.jsonl"), [{"context": context, "answers": ["x"]} for context in (text, "short")])
    assert served("--scaling", "native", "truncate:tokens=105", "--max-new-tokens", 5).status == 0
    short, cut, whole = sorted((body["messages"][0]["content"] for body in server.samples), key=len)
    # A token is a byte. The template takes 19, of which one stands at the end.
    assert (short, cut, whole) == ("short", text[:32] + text[-49:], text)
    assert sorted(sample["cut_tokens"] for sample in read_samples(Path("run"))) == [0, 0, 0, 400 - 81]


def test_tasks_without_a_chat_format_are_one_user_message(served, server):
    rows = [longbench_row("It’s here.", ["first"])]
    for task in ("lcc", "samsum"):
        write_rows(Path(f"longbench/{task}.jsonl"), rows)
    server.answer = lambda text: completion("first\nsecond")
    done = served("--suite", "longbench", "--data", "longbench", "--prompts", "builtin", "--json")
    assert done.rows["samsum", None]["score"] == pytest.approx(100)
    write_rows(Path("m4le/nq-open.jsonl"), [row := m4le_row()])
    assert served("--suite", "m4le", "--data", "m4le").status == 0
    assert [len(body["messages"]) for body in server.samples] == [1, 1, 1]
    assert server.samples[-1]["messages"][0]["content"] == f"{row['instruction']}\n{row['input']}"


def test_a_generated_prompt_fills_its_length_with_the_template(served, server, checkpoint):
    for _ in "12":  # the second reads RULER's cache
        assert (
            served(
                "--suite", "ruler", "--tasks", "niah_single_1", "--lengths", 900, "--limit", 1, out=()
            ).status
            == 0
        )
    first, second = server.samples
    assert first == second
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint())
    ids = tokenizer.apply_chat_template(first["messages"], add_generation_prompt=True)["input_ids"]
    assert 780 < len(ids) + first["max_completion_tokens"] <= 900
    assert first["messages"][0]["content"].splitlines()[-1].startswith("The secret")


def test_summaries_and_a_second_pass_are_asked_of_the_server(served, server):
    server.answer = lambda text: completion("GIST", reasoning="hmm")
    write_rows(Path("rows.jsonl"), [{"context": "a " * 500, "answers": ["x"]}])
    assert served("--context", "summarize", out=()).status == 0
    assert server.samples[-1]["messages"][0]["content"] == "1. GIST"
    row = {"_id": "a", "context": "DOCUMENT", "question": "?", "answer": "B", "domain": "Single-Document QA"}
    row |= {"sub_domain": "Legal", "difficulty": "easy", "length": "short"}
    write_rows(Path("v2.jsonl"), [row | {f"choice_{letter}": letter for letter in "ABCD"}])
    server.answer = lambda text: completion(
        "The correct answer is (B)" if "GIST" in text else "GIST", usage={"prompt_tokens": len(text)}
    )
    flags = "--suite", "longbench-v2", "--data", "v2.jsonl", "--prompts", "builtin", "--mode", "cot"
    assert served(*flags).status == 0
    sample, first = samples()["a"], server.samples[-2]["messages"][0]["content"]
    assert (sample["first_output"], sample["score"]) == ("GIST", 100)
    assert sample["served_prompt_tokens"] == len(first)


def pairs_config(server, checkpoint):
    Path("pairs.toml").write_text(
        f'suite = "custom"\ndata = "rows.jsonl"\ntemplate = "{{context}}"\nmax_new_tokens = 2\n'
        f'metric = "exact"\ndtype = "float32"\n'
        f'[[pair]]\nmodel = "{checkpoint()}"\nscaling = ["native", "yarn"]\n'
        f'[[pair]]\nmodel = "remote"\nscaling = "native"\nendpoint = "{server.url}"\n'
        f'tokenizer = "{checkpoint()}"\ntrained_length = 2000\napi_key_env = "OTHER_KEY"\n'
    )
    return "--config", "pairs.toml", "--model", checkpoint(), "--out", "run"


@pytest.mark.usefixtures("served")
def test_one_run_compares_a_local_model_with_a_served_one(
    evaluate, evalsuite, server, checkpoint, monkeypatch
):
    monkeypatch.setenv("OTHER_KEY", "another-secret")
    flags = pairs_config(server, checkpoint)
    server.answer = lambda text: failure(401, "no")
    assert (evaluate(*flags).status, Path("run").exists()) == (2, False)
    server.answer = lambda text: completion()
    scores = {(r["model"], r["scaling"]): r["score"] for r in evaluate(*flags, "--json").results}
    local = str(checkpoint())
    assert scores == {(local, "native"): 0, (local, "yarn"): 0, ("remote", "native"): 100}
    assert server.keys == {"Bearer another-secret"}
    assert "another-secret" not in stored_text()
    report = evalsuite("report", "run")
    assert report.status == 0
    assert f"remote, served at {server.url}" in report.out


def test_previews_send_nothing(served, server):
    assert (
        "--- prompt\n[user]\na\n--- end"
        in served("--show-prompt", "--api-key-env", "NO_SUCH_KEY", out=()).out
    )
    total = json.loads(served("--dry-run", "--json", "--max-new-tokens", 5).out)["total"]
    assert total == {
        "samples": 3,
        "done": 0,
        "failed": 0,
        "missing": 3,
        "prompt_tokens": 60,
        "output_budget": 15,
    }
    assert not server.received


def test_a_folder_refuses_the_same_name_on_another_server(served):
    assert served().status == 0
    with serving() as other:
        done = served(url=other.url)
    assert (done.status, other.received) == (2, [])
    assert "endpoint was" in done.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--scaling truncate+yarn", "yarn acts inside the model"),
        ("--scaling none", "none acts inside the model"),
        ("--scaling snapkv", "snapkv acts inside the model"),
        ("--scaling truncate:tokens=2", "at least 8 tokens"),
        ("--suite perplexity", "cannot run --suite perplexity"),
        ("--suite divergence", "cannot run --suite divergence"),
        ("--suite quick", "try --suite passkey"),
        ("--suite longbench-v2 --mode likelihood", "cannot run --mode likelihood"),
        ("--chat-format llama2", "applies its own template"),
        ("--dtype float16", "--dtype does not apply"),
        ("--workers 2", "--workers does not apply"),
        ("--adapter ./lora", "--adapter does not apply"),
        ("--dry-run --card 80GB", "--card"),
        (f"--api-key-env {KEY}", "that one is unset"),
        ("--api-key-env NO_SUCH_KEY", "NO_SUCH_KEY, which --api-key-env names, is not set"),
        ("--endpoint 127.0.0.1/v1", "base URL"),
        (f"--endpoint URL?key={KEY}", "may hold no key"),
        (f"--endpoint URL/{KEY}", "may hold no key"),
        (f"--endpoint http://me:{KEY[:18]}@HOST/v1", "may hold no key"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_request(served, server, flags, cause):
    done = served(
        *flags.replace("URL", server.url).replace("HOST", f"127.0.0.1:{server.server_port}").split()
    )
    assert (done.status, server.received, Path("run").exists()) == (2, [], False)
    assert cause in done.err
    assert KEY[:18] not in done.err


def test_missing_settings_are_named(evaluate, server, monkeypatch):
    flags = "--endpoint", server.url, "--model", "remote", "--suite", "passkey"
    assert "--tokenizer ID_OR_DIR" in (err := evaluate(*flags).err)
    assert "--trained-length N" in err
    assert "--concurrency needs --endpoint" in evaluate("--concurrency", 2).err
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n{KEY}")
    assert "a line end" in (err := evaluate(*flags).err)
    assert KEY not in err


@pytest.fixture
def endpoint(server, checkpoint):
    return Endpoint(ServedInfo({"model": str(checkpoint()), "endpoint": server.url, "trained_length": 99}))


def test_several_messages_and_sampling_are_passed_on(endpoint, server):
    turns = [{"role": role, "content": f"{role} says"} for role in ("system", "user", "assistant", "user")]
    sampling = {"temperature": 0.6, "top_p": 0.9, "top_k": 20}
    ids = endpoint.tokenizer.encode_turns(turns)
    assert len(list(endpoint.run(Generate(ids, max_new_tokens=4, seed=n, **sampling) for n in (1, 2)))) == 2
    for seed, body in enumerate(sorted(server.received, key=lambda body: body["seed"]), 1):
        assert body.items() >= {"messages": turns, "seed": seed, **sampling}.items()


def test_a_request_that_a_server_would_change_is_refused(endpoint):
    ids = endpoint.tokenizer.encode_chat("a")
    for cause, request in {
        "cannot score": Score(ids),
        "min_new_tokens": Generate(ids, max_new_tokens=2, min_new_tokens=1),
        "stop_ids": Generate(ids, max_new_tokens=2, stop_ids=[5]),
        "plain text": Generate([9, 9], max_new_tokens=2),
    }.items():
        with pytest.raises(InputError, match=cause):
            list(endpoint.run([request]))


def test_each_draw_is_a_request_with_a_seed_of_its_own(served, server):
    assert served("--temperature", 0.5, "--draws", 2, "--json").rows["overall", None]["n"] == 3
    seeds = [body["seed"] for body in server.received if body.get("temperature") == 0.5]
    assert len(seeds) == len(set(seeds)) == len(read_samples(Path("run"))) == 6
