"""The shape of a decoder, from config.json.

Read directly, because importing transformers' classes would add seconds to every start.
"""

from typing import Annotated, Any

import msgspec

from chairlift.errors import StartupError

Size = Annotated[int, msgspec.Meta(gt=0)]

# What transformers assumes, for each family, where config.json is silent.
QWEN_DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32768}
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": QWEN_DEFAULTS,
    "qwen3": QWEN_DEFAULTS | {"head_dim": 128},
}
# Options that change the maths, with the only values that are implemented.
FIXED_OPTIONS = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "quantization_config": (),
    "dual_chunk_attention_config": (),
    "llama_4_scaling": (),
    "per_layer_config": (),
}


class ModelConfig(msgspec.Struct, kw_only=True):
    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: Size
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Size | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    rope_parameters: dict[str, Any]
    dtype: str

    def has_bias(self, projection: str) -> bool:
        if projection.startswith("mlp."):
            return self.mlp_bias and self.model_type == "llama"
        if self.model_type == "qwen2":
            return projection != "self_attn.o_proj"
        return self.attention_bias and self.model_type != "mistral"

    def count_parameters(self) -> tuple[int, int]:
        """In the layers' matrices, and in the embedding and the head."""
        attention = 2 * self.head_dim * (self.num_attention_heads + self.num_key_value_heads)
        in_layer = self.hidden_size * (attention + 3 * self.intermediate_size)
        num_tables = 1 if self.tie_word_embeddings else 2
        return self.num_hidden_layers * in_layer, num_tables * self.vocab_size * self.hidden_size

    @property
    def has_qk_norm(self) -> bool:
        return self.model_type == "qwen3"

    def window(self, layer: int) -> int:
        """How many positions a token sees in this layer, or 0 for all."""
        is_qwen = self.model_type.startswith("qwen")
        if self.model_type == "llama" or (is_qwen and not self.use_sliding_window):
            return 0
        if self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        else:
            slides = not is_qwen or layer >= self.max_window_layers
        return (self.sliding_window or 0) if slides else 0


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    _refuse_unsupported(raw)
    values = FAMILY_DEFAULTS[raw["model_type"]] | raw
    values["dtype"] = raw.get("dtype") or raw.get("torch_dtype") or "float32"
    try:
        values["num_key_value_heads"] = (
            values.get("num_key_value_heads") or raw["num_attention_heads"]
        )
        values["head_dim"] = (
            values.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"]
        )
        values["rope_parameters"] = _rope_parameters(values)
        config = msgspec.convert(values, ModelConfig)
    except KeyError as error:
        raise StartupError(f"config.json has no {error}") from error
    except (msgspec.ValidationError, TypeError, ZeroDivisionError) as error:
        raise StartupError(f"config.json is not valid: {error}") from error
    if config.num_attention_heads % config.num_key_value_heads:
        raise StartupError("num_attention_heads must be a multiple of num_key_value_heads")
    if config.head_dim % 2:
        raise StartupError(f"head_dim must be even, and is {config.head_dim}")
    if config.layer_types and len(config.layer_types) != config.num_hidden_layers:
        raise StartupError("layer_types must have one entry for each of num_hidden_layers")
    return config


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    if not raw:
        raise StartupError("the model has no config.json")
    if raw.get("model_type") not in FAMILY_DEFAULTS:
        raise StartupError(
            f"model_type {raw.get('model_type')!r} is not supported; "
            f"these are: {', '.join(FAMILY_DEFAULTS)}"
        )
    for architecture in raw.get("architectures") or ():
        if not architecture.endswith("ForCausalLM"):
            raise StartupError(f"architecture {architecture} does not generate text")
    for option, implemented in FIXED_OPTIONS.items():
        if raw.get(option) is not None and raw[option] not in implemented:
            raise StartupError(
                f"config.json sets {option} to {raw[option]}, which is not supported"
            )
    for layer_type in raw.get("layer_types") or ():
        if layer_type not in ("full_attention", "sliding_attention"):
            raise StartupError(f"layer_types holds {layer_type!r}, which is not supported")


def _rope_parameters(values: dict[str, Any]) -> dict[str, Any]:
    """One spelling for the three that checkpoints use."""
    given = values.get("rope_scaling") or values.get("rope_parameters") or {}
    rope = {name: value for name, value in dict(given).items() if value is not None}
    older_type = rope.pop("type", "default")
    rope.setdefault("rope_type", older_type)
    rope.setdefault("rope_theta", values.get("rope_theta") or 10_000.0)
    trained_len = values.get("original_max_position_embeddings")
    if trained_len:
        rope["original_max_position_embeddings"] = trained_len
    rope.setdefault("original_max_position_embeddings", values["max_position_embeddings"])
    return rope
