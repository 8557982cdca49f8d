"""Models that need no download: real shapes, for `--load-format dummy`, and a made-up tokenizer."""

import itertools
import json
import string
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END_TOKEN = "<|end|>"
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LLAMA_8B: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "rope_parameters": _LLAMA3_ROPE | {"factor": 8.0},
}
LLAMA_1B = LLAMA_8B | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "head_dim": 64,
    "tie_word_embeddings": True,
    "rope_parameters": _LLAMA3_ROPE | {"factor": 32.0},
}
# Small enough for Triton's interpreter.
TOY = LLAMA_8B | {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
}
# The contents of each model's config.json.
SHAPES = {"llama-3.1-8b": LLAMA_8B, "llama-3.2-1b": LLAMA_1B, "toy": TOY}


def write_model(folder: Path, config: dict[str, Any]) -> Path:
    """Everything that a server reads but the weights. The last token id ends a sequence."""
    folder.mkdir(parents=True, exist_ok=True)
    special_ids = {"bos_token_id": None, "eos_token_id": config["vocab_size"] - 1}
    (folder / "config.json").write_text(json.dumps(config | special_ids, indent=2))
    make_tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"))
    settings = {"eos_token": END_TOKEN, "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def make_tokenizer(vocab_size: int) -> Tokenizer:
    """Byte-level BPE in which every id has text, so it costs what a real one does to use."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    spaced_words = (
        ("\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}" + "".join(letters[:-1]), letters[-1])
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    merges = list(itertools.islice(spaced_words, vocab_size - len(pieces) - 1))
    pieces += ["".join(merge) for merge in merges]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END_TOKEN])
    return tokenizer
