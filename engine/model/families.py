"""A model family is a translation of its config and the names of its weights."""

from collections.abc import Callable
from dataclasses import dataclass

from engine.errors import InputError
from engine.model.config import ConfigReader, ModelConfig, Positions
from engine.model.rope_config import read_rotary

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    prefix: str  # on all but the head; files saved from the bare model lack it
    embedding: str
    embedding_norm: str = ""
    final_norm: str
    head: str
    layers: str
    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    qkv: tuple[str, ...]  # joined in this order
    qkv_grouped: bool = False  # one matrix that holds, for each KV head, its queries, key and value
    out: str
    mlp_in: tuple[str, ...]  # the gate first
    mlp_out: str
    buffers: tuple[str, ...] = ()  # suffixes of saved tensors that are not weights


@dataclass(frozen=True)
class Family:
    read_config: Callable[[ConfigReader], ModelConfig]
    names: WeightNames


def _llama(config: ConfigReader) -> ModelConfig:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.find(int, "head_dim") or _head_dim(hidden, heads)
    attention_bias = config.get(False, "attention_bias")
    return ModelConfig(
        vocab=config.size("vocab_size"),
        hidden=hidden,
        layers=config.size("num_hidden_layers"),
        heads=heads,
        kv_heads=config.get(heads, "num_key_value_heads"),
        head_dim=head_dim,
        mlp_hidden=config.size("intermediate_size"),
        positions=read_rotary(config, head_dim, config.get(10_000.0, "rope_theta"), fraction=None),
        activation=_activation(config.get("silu", "hidden_act")),
        gated=True,
        layer_norm=False,
        norm_eps=config.get(1e-6, "rms_norm_eps"),
        qkv_bias=attention_bias,
        out_bias=attention_bias,
        mlp_bias=config.get(False, "mlp_bias"),
        tied=config.get(False, "tie_word_embeddings"),
    )


def _gpt_neox(config: ConfigReader) -> ModelConfig:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = _head_dim(hidden, heads)
    attention_bias = config.get(True, "attention_bias")
    base = config.get(10_000.0, "rotary_emb_base", "rope_theta")
    fraction = config.get(0.25, "rotary_pct", "partial_rotary_factor")
    return ModelConfig(
        vocab=config.size("vocab_size"),
        hidden=hidden,
        layers=config.size("num_hidden_layers"),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        mlp_hidden=config.size("intermediate_size"),
        positions=read_rotary(config, head_dim, base, fraction),
        activation=_activation(config.get("gelu", "hidden_act")),
        gated=False,
        layer_norm=True,
        norm_eps=config.get(1e-5, "layer_norm_eps"),
        qkv_bias=attention_bias,
        out_bias=attention_bias,
        mlp_bias=True,
        tied=config.get(False, "tie_word_embeddings"),
        parallel_residual=config.get(True, "use_parallel_residual"),
    )


def _bloom(config: ConfigReader) -> ModelConfig:
    config.refuse("apply_residual_connection_post_layernorm")
    if config.raw("slow_but_exact") and config.get(1, "pretraining_tp") > 1:
        config.refuse("slow_but_exact")  # transformers then leaves out two biases in each layer
    hidden, heads = config.size("n_embed", "hidden_size"), config.size("num_attention_heads", "n_head")
    return ModelConfig(
        vocab=config.size("vocab_size"),
        hidden=hidden,
        layers=config.size("num_hidden_layers", "n_layer"),
        heads=heads,
        kv_heads=heads,
        head_dim=_head_dim(hidden, heads),
        mlp_hidden=4 * hidden,
        positions=Positions(window=config.get(2048, "seq_length")),
        activation="gelu_tanh",
        gated=False,
        layer_norm=True,
        norm_eps=config.get(1e-5, "layer_norm_epsilon"),
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        tied=config.get(True, "tie_word_embeddings"),
        embedding_norm=True,
    )


def _head_dim(hidden: int, heads: int) -> int:
    if hidden % heads:
        raise InputError(f"a hidden size of {hidden} cannot be split among {heads} heads")
    return hidden // heads


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise InputError(f"hidden_act '{name}' is not implemented; {', '.join(_ACTIVATIONS)} are")
    return _ACTIVATIONS[name]


FAMILIES = {
    "llama": Family(
        _llama,
        WeightNames(
            prefix="model.",
            embedding="embed_tokens",
            final_norm="norm",
            head="lm_head",
            layers="layers",
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            out="self_attn.o_proj",
            mlp_in=("mlp.gate_proj", "mlp.up_proj"),
            mlp_out="mlp.down_proj",
            buffers=("rotary_emb.inv_freq",),
        ),
    ),
    "gpt_neox": Family(
        _gpt_neox,
        WeightNames(
            prefix="gpt_neox.",
            embedding="embed_in",
            final_norm="final_layer_norm",
            head="embed_out",
            layers="layers",
            qkv=("attention.query_key_value",),
            qkv_grouped=True,
            out="attention.dense",
            mlp_in=("mlp.dense_h_to_4h",),
            mlp_out="mlp.dense_4h_to_h",
            buffers=(".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq"),
        ),
    ),
    "bloom": Family(
        _bloom,
        WeightNames(
            prefix="transformer.",
            embedding="word_embeddings",
            embedding_norm="word_embeddings_layernorm",
            final_norm="ln_f",
            head="lm_head",
            layers="h",
            qkv=("self_attention.query_key_value",),
            qkv_grouped=True,
            out="self_attention.dense",
            mlp_in=("mlp.dense_h_to_4h",),
            mlp_out="mlp.dense_4h_to_h",
        ),
    ),
}
