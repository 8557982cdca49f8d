"""The shape of a decoder, from config.json.

Read directly, because importing transformers' classes would add seconds to every start.
"""

from typing import Annotated, Any

import msgspec

from chairlift.errors import StartupError
from gpu_worker.quantization.schemes import Format, parse_scheme

Size = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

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
    "compression_config": (),
    "dual_chunk_attention_config": (),
    "llama_4_scaling": (),
    "per_layer_config": (),
}
ROPE_NEEDS: dict[str, tuple[str, ...]] = {
    "default": (),
    "dynamic": (),  # Its scaling begins only past max_position_embeddings, which is our limit.
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}


class Rope(msgspec.Struct, kw_only=True):
    rope_type: str
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    original_max_position_embeddings: Size
    factor: Positive | None = None
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 1
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: float = 0
    mscale_all_dim: float = 0


class ModelConfig(msgspec.Struct, kw_only=True, dict=True):
    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: int = 0  # 0 until `__post_init__`, where config.json is silent.
    head_dim: int = 0
    max_position_embeddings: Size
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Size | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    rope_parameters: Rope
    dtype: str
    quantization_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.num_key_value_heads < 0 or self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim <= 0 or self.head_dim % 2:
            raise ValueError(f"head_dim must be positive and even, and is {self.head_dim}")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry for each of num_hidden_layers")
        self._scheme = parse_scheme(self.quantization_config) if self.quantization_config else None

    def format_of(self, module: str) -> Format | None:
        """How a projection is stored, or None if it is not quantized."""
        return self._scheme(module) if self._scheme else None

    def projections(self) -> dict[str, tuple[int, dict[str, int]]]:
        """A layer's matmuls: the inputs of each, and the outputs of the projections in it."""
        hidden, wide = self.hidden_size, self.intermediate_size
        q, kv = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        return {
            "qkv": (hidden, qkv),
            "attention_out": (q, {"self_attn.o_proj": hidden}),
            "gate_up": (hidden, {"mlp.gate_proj": wide, "mlp.up_proj": wide}),
            "down": (wide, {"mlp.down_proj": hidden}),
        }

    def has_bias(self, projection: str) -> bool:
        if projection.startswith("mlp."):
            return self.mlp_bias and self.model_type == "llama"
        if self.model_type == "qwen2":
            return projection != "self_attn.o_proj"
        return self.attention_bias and self.model_type != "mistral"

    def count_parameters(self) -> tuple[int, int]:
        """In the layers' matrices, and in the embedding and the head."""
        in_layer = sum(width * sum(sizes.values()) for width, sizes in self.projections().values())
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
    values["rope_parameters"] = _rope_parameters(values)
    # Null means "the default" for every option but the window, where it means "none".
    given = {k: v for k, v in values.items() if v is not None or k == "sliding_window"}
    try:
        return msgspec.convert(given, ModelConfig)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json is not valid: {error}") from error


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
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise StartupError("rope_scaling and rope_parameters must be one object, for all layers")
    rope = {name: value for name, value in given.items() if value is not None}
    if rope.get("partial_rotary_factor", 1) != 1:
        raise StartupError("partial_rotary_factor is not supported")
    if "factor" in rope and not rope.keys() & {"type", "rope_type"}:
        raise StartupError("rope_scaling has a factor and no rope_type")
    older_type = rope.pop("type", "default")
    rope.setdefault("rope_type", older_type)
    rope.setdefault("rope_theta", values.get("rope_theta") or 10_000.0)
    trained_len = values.get("original_max_position_embeddings")
    if trained_len:
        rope["original_max_position_embeddings"] = trained_len
    rope.setdefault("original_max_position_embeddings", values["max_position_embeddings"])
    for name in ROPE_NEEDS.get(str(rope["rope_type"]), ()):
        if name not in rope:
            raise StartupError(f"rope_type {rope['rope_type']!r} needs {name} in config.json")
    if str(rope["rope_type"]) not in ROPE_NEEDS:
        raise StartupError(
            f"rope_type {rope['rope_type']!r} is not supported; these are: {', '.join(ROPE_NEEDS)}"
        )
    return rope
