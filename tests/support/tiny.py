"""Tiny random checkpoints, saved as transformers saves real ones."""

import json
import random
import shutil

import tokenizers
import torch
import transformers

WINDOW = 64
# Past one slice of the LM head, and past the tokenizer, as real embeddings are.
VOCAB = 2100
SPECIAL_TOKENS = ["<s>", "</s>", "<|turn|>", "<|end|>", "<|user|>", "<|assistant|>", "<think>", "</think>"]
BOS, EOS, END_OF_TURN = 0, 1, 3
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% if enable_thinking %}<think>{% endif %}{% endif %}"
)

_COMMON = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "num_hidden_layers": 2}
_ROTARY = {"intermediate_size": 72, "max_position_embeddings": WINDOW}
_FAMILIES = {
    "llama": _ROTARY
    | {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 24},
    "gpt_neox": _ROTARY | {"hidden_size": 96, "num_attention_heads": 3},
    "bloom": {"hidden_size": 60, "num_attention_heads": 6},
}


def save_checkpoint(folder, family, shard_size="1GB", dtype="float32", **values):
    config = transformers.AutoConfig.for_model(family, **(_COMMON | _FAMILIES[family] | values))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # The default ones, zeros and small weights would hide swapped norms, lost biases and wrong positions.
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_gain), std=0.2)
    transformers.logging.disable_progress_bar()
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    """One token for each byte, with a BOS that only the post-processor knows of."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: id for id, token in enumerate(SPECIAL_TOKENS + alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    ).save_pretrained(folder)
    return folder


def edited(source, target, drop=(), **values):
    """A copy of a checkpoint with other values in its config.json."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text()) | values
    (target / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in drop}))
    return target


def random_ids(count, seed=0):
    return random.Random(seed).choices(range(len(SPECIAL_TOKENS), VOCAB), k=count)
