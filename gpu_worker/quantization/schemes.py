"""How a checkpoint stores each projection, from config.json's quantization_config."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from chairlift.errors import StartupError

Options = dict[str, Any]
Size = Annotated[int, msgspec.Meta(gt=0)]
Layout = Literal["fp8", "int8", "packed", "awq", "gptq", "gptq_v2"]


class Format(NamedTuple):
    layout: Layout
    bits: int
    # The outputs and the inputs that share one scale, where 0 is all of them.
    block: tuple[int, int]
    has_zeros: bool = False
    is_reordered: bool = False


# A module's format, given its name, or None where it is not quantized.
Scheme = Callable[[str], Format | None]

# Each table has the options that are known: the values that are implemented, or ANY. Any other
# option might change the maths, and so must be unset.
ANY = ()
FP8_OPTIONS = {
    "activation_scheme": ("dynamic", "static"),
    "fmt": ("e4m3",),
    "scale_fmt": ("float",),
    "expert_dtype": ("fp8",),
} | dict.fromkeys(
    ["weight_block_size", "ignored_layers", "modules_to_not_convert", "dequantize"], ANY
)
# These say how the weights were calibrated, or which kernels another library should use.
HISTORY = """batch_size block_name_to_quantize cache_block_outputs damp_percent dataset do_fuse
    exllama_config fuse_max_seq_len max_input_length meta model_file_base_name model_name_or_path
    model_seqlen module_name_preceding_first_block modules_to_fuse pad_token_id static_groups
    tokenizer true_sequential use_cuda_fp16 use_exllama disable_exllama act_group_aware"""
INT4_OPTIONS = {"bits": (4,), "pack_dtype": ("int32",), "lm_head": (False,)} | dict.fromkeys(
    [*HISTORY.split(), "group_size", "sym"], ANY
)
AWQ_OPTIONS = (
    INT4_OPTIONS
    | dict.fromkeys(["version", "format", "checkpoint_format"], ("gemm", "GEMM"))
    | {"zero_point": (True,), "backend": ("autoawq", "auto"), "modules_to_not_convert": ANY}
)
GPTQ_OPTIONS = (
    INT4_OPTIONS
    | dict.fromkeys(["format", "checkpoint_format"], ("gptq", "gptq_v2"))
    | dict.fromkeys(["desc_act", "backend", "modules_in_block_to_quantize"], ANY)
)
BYTE_FORMATS = ("int-quantized", "float-quantized", "naive-quantized")
COMPRESSED_OPTIONS = {
    "format": ("pack-quantized", *BYTE_FORMATS, "mixed-precision"),
    "quantization_status": ("compressed", "frozen"),
} | dict.fromkeys(
    ["config_groups", "ignore", "global_compression_ratio", "version", "sparsity_config"], ANY
)
GROUP_OPTIONS = {"format": ("pack-quantized", *BYTE_FORMATS)} | dict.fromkeys(
    ["targets", "weights", "input_activations"], ANY
)
ROUNDING_OPTIONS = {"type": ("int", "float")} | dict.fromkeys(
    ["symmetric", "group_size", "block_structure", "observer", "observer_kwargs", "zp_dtype"], ANY
)
ACTIVATION_OPTIONS = ROUNDING_OPTIONS | {"num_bits": (8,), "strategy": ANY, "dynamic": ANY}
WEIGHT_OPTIONS = ROUNDING_OPTIONS | {
    "strategy": ("tensor", "channel", "group", "block"),
    "actorder": (False, True, "group", "dynamic", "weight", "static"),
    "num_bits": (4, 8),
}


def parse_scheme(raw: Options) -> Scheme:
    parsers = {"fp8": _fp8, "compressed-tensors": _compressed, "awq": _awq, "gptq": _gptq}
    options = dict(raw)
    method = str(options.pop("quant_method", None))
    if method not in parsers:
        raise StartupError(
            f"quantization_config has quant_method {method!r}, which is not supported; "
            f"these are: {', '.join(parsers)}"
        )
    try:
        return parsers[method](options)
    except re.error as error:
        raise StartupError(f"quantization_config has a bad pattern, {error.pattern!r}") from error


def _fp8(options: Options) -> Scheme:
    _check(options, FP8_OPTIONS)
    block = _get(options, "weight_block_size", tuple[Size, Size] | None) or (1, 0)
    skipped = _get(options, "modules_to_not_convert", list[str], [])
    skipped += _get(options, "ignored_layers", list[str], [])
    # An entry is the end of a module's name, or a pattern for the module or one that holds it.
    patterns = [re.compile(rf"(?:{key})(?:$|\.|(?<=\.))|.*{re.escape(key)}$") for key in skipped]
    return lambda name: None if any(p.match(name) for p in patterns) else Format("fp8", 8, block)


def _awq(options: Options) -> Scheme:
    _check(options, AWQ_OPTIONS)
    form = Format("awq", 4, (1, _group_size(options, 128)), has_zeros=True)
    skipped = _get(options, "modules_to_not_convert", list[str], [])
    return lambda name: None if any(key in name for key in skipped) else form


def _gptq(options: Options) -> Scheme:
    _check(options, GPTQ_OPTIONS)
    layout: Any = options.get("checkpoint_format") or options.get("format") or "gptq"
    is_reordered = _get(options, "desc_act", bool, False)
    form = Format(layout, 4, (1, _group_size(options, 128)), True, is_reordered)
    stages = _get(options, "modules_in_block_to_quantize", list[list[str]], [[""]])
    endings = tuple(ending for stage in stages for ending in stage)
    return lambda name: form if name.endswith(endings) else None


def _compressed(options: Options) -> Scheme:
    _check(options, COMPRESSED_OPTIONS)
    # Sparse weights that are stored in full are only weights with many zeros.
    sparsity = _get(options, "sparsity_config", Options, {}).get("format", "dense")
    _check({"sparsity_config": sparsity}, {"sparsity_config": ("dense",)})
    formats: dict[str, Format] = {}
    for group in _get(options, "config_groups", dict[str, Options], {}).values():
        form = _group_format(group | {"format": group.get("format") or options.get("format")})
        formats |= dict.fromkeys(_get(group, "targets", list[str]), form)
    ignored = [_matcher(target) for target in _get(options, "ignore", list[str], [])]
    # A module's own name comes first, then a pattern, and then its class.
    ranked = sorted(formats, key=lambda target: (target == "Linear", "re:" in target, target))
    targets = [(_matcher(target), formats[target]) for target in ranked]

    def scheme(name: str) -> Format | None:
        if any(matches(name) for matches in ignored):
            return None
        return next((form for matches, form in targets if matches(name)), None)

    for table in ("lm_head", "model.embed_tokens"):
        if scheme(table):
            raise StartupError(f"quantization_config quantizes {table}, which is not supported")
    return scheme


def _group_format(group: Options) -> Format:
    _check(group, GROUP_OPTIONS)
    _check(_get(group, "input_activations", Options, {}), ACTIVATION_OPTIONS, "input_activations.")
    weights = _get(group, "weights", Options)
    _check(weights, WEIGHT_OPTIONS, "weights.")
    kind, bits = weights.get("type") or "int", weights.get("num_bits") or 8
    layouts: dict[tuple[str, int, bool], Layout] = {
        ("float", 8, False): "fp8",
        ("int", 8, False): "int8",
        ("int", 8, True): "packed",
        ("int", 4, True): "packed",
    }
    layout = layouts.get((kind, bits, group["format"] == "pack-quantized"))
    has_zeros = not _get(weights, "symmetric", bool, True)
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    if (
        layout is None
        or (layout == "fp8" and has_zeros)
        or (layout == "packed" and strategy in ("tensor", "block"))
    ):
        raise StartupError(
            f"quantization_config has {'a' * has_zeros}symmetric {kind}{bits} weights, scaled by "
            f"{strategy}, in format {group['format']}, which is not supported"
        )
    if strategy == "block":
        block = _get(weights, "block_structure", tuple[Size, Size])
    elif strategy == "group":
        block = 1, _group_size(weights, None)
    else:
        block = int(strategy == "channel"), 0
    is_reordered = weights.get("actorder") in (True, "group", "dynamic")
    return Format(layout, bits, block, has_zeros, is_reordered)


def _matcher(target: str) -> Callable[[str], object]:
    if target.startswith("re:"):
        return re.compile(target.removeprefix("re:")).match
    return lambda name: target in (name, "Embedding" if "embed" in name else "Linear")


def _group_size(options: Options, default: int | None) -> int:
    size: int = _get(options, "group_size", int, default)
    if size != -1 and (size <= 0 or size % 2):
        raise StartupError(f"quantization_config's group_size is {size}, and must be even or -1")
    return max(size, 0)


def _get(options: Options, name: str, kind: Any, default: Any = None) -> Any:
    try:
        return msgspec.convert(default if options.get(name) is None else options[name], kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"quantization_config's {name} is not valid: {error}") from error


def _check(options: Options, known: Mapping[str, tuple[Any, ...]], within: str = "") -> None:
    for name, value in options.items():
        if name in known:
            is_supported = value is None or known[name] == ANY or value in known[name]
        else:
            is_supported = not value
        if not is_supported:
            raise StartupError(
                f"quantization_config sets {within}{name} to {value}, which is not supported"
            )
