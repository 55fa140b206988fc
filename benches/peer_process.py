"""Another engine, run by its own environment's Python. It imports nothing of ours.

The one argument is its settings as JSON. Each line on stdin is a job, and each line on stdout its timing.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import packages_distributions, version
from itertools import groupby
from types import SimpleNamespace
from typing import Any, TypeAlias
from uuid import uuid4

# tokens, and either max_new_tokens, min_new_tokens, stop_ids and context_len, or is_scored (only for vLLM)
Request: TypeAlias = dict[str, Any]
Run: TypeAlias = Callable[[list[Request]], list[list[Any]]]

_VLLM_SETTINGS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# A score asks for one token past its text, which may pass the window. That token never runs.
_VLLM_SETTINGS["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
# One process, since the others would poll on the cores that it computes on.
_VLLM_CPU_SETTINGS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_KVCACHE_SPACE": "4"}
_VLLM_CPU_SETTINGS["VLLM_CPU_NUM_OF_RESERVED_CPU"] = "0"


def transformers(model: str, dtype: str, device: str) -> Run:
    """One request at a time, as LongBench's own script runs it, with fused attention."""
    library, torch = import_module("transformers"), import_module("torch")
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    loaded = library.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, use_kernels=False).to(device)

    def generate(request: Request) -> list[int]:
        ids = torch.tensor([request["tokens"]], device=device)
        output = loaded.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            repetition_penalty=1.0,
            max_new_tokens=request["max_new_tokens"],
            min_new_tokens=request["min_new_tokens"],
            eos_token_id=request["stop_ids"] or None,
            pad_token_id=0,
        )
        return list(output[0, ids.shape[1] :].tolist())

    return lambda job: list(map(generate, job))


def openvino(
    model: str, dtype: str, device: str, batched_tokens: int = 8192, lookup: int = 0, prefix_caching: int = 1
) -> Run:
    """Continuous batching. `model` is the folder that optimum-cli exported. Prompt lookup slows it down."""
    core = import_module("openvino")
    genai = import_module("openvino_genai")
    np = import_module("numpy")
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens, scheduler.cache_size = batched_tokens, 5
    scheduler.enable_prefix_caching = bool(prefix_caching)
    precision = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}[dtype]
    properties: dict[str, Any] = {"INFERENCE_PRECISION_HINT": precision, "KV_CACHE_PRECISION": precision}
    # By default it takes one thread for each physical core.
    properties |= {"ENABLE_HYPER_THREADING": True} | ({"prompt_lookup": True} if lookup else {})
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, device.upper(), properties)

    def decoding(request: Request) -> Any:
        config = genai.GenerationConfig()
        config.max_new_tokens = request["max_new_tokens"]
        config.min_new_tokens = request["min_new_tokens"]
        config.stop_token_ids = set(request["stop_ids"])
        config.ignore_eos = not request["stop_ids"]
        config.eos_token_id = min(request["stop_ids"], default=-1)
        if lookup:
            config.num_assistant_tokens, config.max_ngram_size = lookup, 3
        return config

    def run(job: list[Request]) -> list[list[int]]:
        prompts = [core.Tensor(np.array([request["tokens"]], np.int64)) for request in job]
        return [
            list(each.m_generation_ids[0]) for each in pipeline.generate(prompts, list(map(decoding, job)))
        ]

    run([{"tokens": [1] * 300, "max_new_tokens": 2, "min_new_tokens": 0, "stop_ids": []}])  # a warm-up
    return run


def vllm(
    model: str,
    dtype: str,
    device: str,
    longest: int,
    lookup: int = 4,
    batched_tokens: int = 0,
    eager: int = 0,
) -> Run:
    """`longest` counts a request's prompt and output. `lookup` is the length of a draft, or 0 for none."""
    for name, value in (_VLLM_SETTINGS | (_VLLM_CPU_SETTINGS if device == "cpu" else {})).items():
        os.environ.setdefault(name, value)
    library = import_module("vllm")
    ngrams = {"method": "ngram", "num_speculative_tokens": lookup, "prompt_lookup_max": 4} if lookup else None
    options: dict[str, Any] = {
        "enable_prefix_caching": True,
        "speculative_config": ngrams,
        "enforce_eager": bool(eager),
    }
    options |= {"max_num_batched_tokens": batched_tokens} if batched_tokens else {}
    engine = library.LLM(model, dtype=dtype, max_model_len=longest, **options)

    def decoding(request: Request) -> Any:
        if request.get("is_scored"):
            return library.SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
        return library.SamplingParams(
            temperature=0,
            max_tokens=request["max_new_tokens"],
            min_tokens=request["min_new_tokens"],
            stop_token_ids=request["stop_ids"],
            ignore_eos=True,
            detokenize=False,
        )

    def output(request: Request, result: Any) -> list[Any]:
        if not request.get("is_scored"):
            return list(result.outputs[0].token_ids)
        scored = zip(request["tokens"][1:], result.prompt_logprobs[1:], strict=True)
        return [by_id[token].logprob for token, by_id in scored]

    def run(job: list[Request]) -> list[list[Any]]:
        # The requests of a round share prefixes, as ours do. The salt hides those of earlier rounds.
        salt = uuid4().hex
        prompts = [{"prompt_token_ids": request["tokens"], "cache_salt": salt} for request in job]
        return list(map(output, job, engine.generate(prompts, list(map(decoding, job)), use_tqdm=False)))

    return run


def kvpress(model: str, dtype: str, device: str) -> Run:
    """Its own pipeline under SnapKV at a quarter of the cache, which compresses each context once."""
    library, torch = import_module("kvpress"), import_module("torch")
    hub = import_module("transformers")
    hub.logging.disable_progress_bar()
    pipeline = hub.pipeline("kv-press-text-generation", model=model, dtype=dtype, device=device)
    # The pipeline decodes its answers, and stops at these ids. The job wants ids, and has no stop id.
    pipeline.tokenizer = SimpleNamespace(decode=lambda ids, **_: json.dumps(ids.tolist()))
    pipeline.model.generation_config.eos_token_id = []

    def context_of(request: Request) -> list[int]:
        return list(request["tokens"][: request["context_len"] or -1])

    def answer(context: list[int], asked: list[Request]) -> list[list[int]]:
        questions = [torch.tensor([request["tokens"][len(context) :]]) for request in asked]
        ids = {"context_ids": torch.tensor([context]), "questions_ids": questions}
        press = library.SnapKVPress(compression_ratio=0.75)
        answers = pipeline.forward(ids, max_new_tokens=asked[0]["max_new_tokens"], press=press)
        return list(map(json.loads, answers))

    return lambda job: [ids for key, asked in groupby(job, context_of) for ids in answer(key, list(asked))]


PEERS: dict[str, tuple[str, Callable[..., Run]]] = {  # with the module that each imports
    "transformers": ("transformers", transformers),
    "openvino": ("openvino_genai", openvino),
    "vllm": ("vllm", vllm),
    "kvpress": ("kvpress", kvpress),
}


def main() -> None:
    settings = json.loads(sys.argv[1])
    module, start = PEERS[settings.pop("peer")]
    # Before the minutes of start-up. The package may have another name than its module, as vllm-cpu does.
    if not (packages := packages_distributions().get(module)):
        sys.exit(f"{module} is not installed for {sys.executable}")
    # Libraries print to stdout.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    run = start(**settings)
    print(json.dumps(f"{packages[0]} {version(packages[0])}"), file=replies, flush=True)
    for job in map(json.loads, sys.stdin):
        started = time.perf_counter()
        outputs = run(job)
        seconds = time.perf_counter() - started
        if start is openvino:  # nothing else empties its prefix cache, and the next round has these prompts
            del run
            run = start(**settings)
        print(json.dumps([seconds, outputs]), file=replies, flush=True)


if __name__ == "__main__":
    main()
