"""In float32, greedy output equals transformers' for every family, however it is scheduled."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.engine import Engine
from tests.support.models import SMOL, save_tiny_model
from tests.support.oracle import assert_greedy, output_logits, random_prompts

WINDOW = 12
SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW}
TRAINED = {"rope_theta": 500.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "llama": ("llama", {}),
    "llama, biases, tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "mistral": ("mistral", {"sliding_window": WINDOW, "head_dim": 24}),
    "qwen2": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "qwen2, window unused": ("qwen2", {"sliding_window": WINDOW, "max_window_layers": 0}),
    "qwen3": (
        "qwen3",
        SLIDING | {"head_dim": 32, "layer_types": ["sliding_attention", "full_attention"]},
    ),
}
ROPES = [
    {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
    {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 500.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | TRAINED,
    {"rope_type": "yarn", "factor": 16.0} | TRAINED,
    {"rope_type": "yarn", "factor": 16.0, "mscale": 1.5, "mscale_all_dim": 0.5} | TRAINED,
    {"rope_type": "yarn", "factor": 16.0, "beta_fast": 3.0, "truncate": False} | TRAINED,
]
PROMPTS = random_prompts([1, WINDOW - 1, WINDOW, WINDOW + 1, 33, 50])
NUM_TOKENS = 20


def check_every_schedule(model, oracle, prompts):
    roomy = Engine(model, dtype="float32")
    alone = [roomy.generate([prompt], NUM_TOKENS)[0] for prompt in prompts]
    assert_greedy(oracle, prompts, alone, NUM_TOKENS)
    assert roomy.generate(prompts, NUM_TOKENS) == alone
    chunked = Engine(model, dtype="float32", max_num_batched_tokens=7)
    assert chunked.generate(prompts, NUM_TOKENS) == alone
    cramped = Engine(model, dtype="float32", kv_cache_tokens=72, block_size=8)
    assert cramped.generate(prompts, NUM_TOKENS) == alone
    assert cramped.stats.num_preemptions_total > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_equals_transformers(tmp_path, family):
    model_type, options = FAMILIES[family]
    check_every_schedule(tmp_path, save_tiny_model(tmp_path, model_type, **options), PROMPTS)


def test_smollm2_equals_transformers():
    oracle = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    texts = ["The capital of France is", "def fibonacci(n):", "A chairlift never stops. " * 4]
    check_every_schedule(SMOL, oracle, [tokenizer.encode(text) for text in texts])


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_each_rope_scaling_equals_transformers(tmp_path, rope):
    oracle = save_tiny_model(tmp_path, rope_parameters=dict(rope))
    assert_greedy(oracle, PROMPTS, Engine(tmp_path).generate(PROMPTS, NUM_TOKENS), NUM_TOKENS)


def test_the_reference_operations_equal_transformers(tmp_path):
    oracle = save_tiny_model(tmp_path, "qwen3", **FAMILIES["qwen3"][1])
    engine = Engine(tmp_path, kernels="torch", dtype="float32", max_num_batched_tokens=20)
    assert_greedy(oracle, PROMPTS, engine.generate(PROMPTS, NUM_TOKENS), NUM_TOKENS)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.03), ("bfloat16", 0.3)]
)
def test_logprobs_equal_transformers_whatever_the_sampling_settings(tmp_path, dtype, tolerance):
    oracle = save_tiny_model(tmp_path)
    engine = Engine(tmp_path, dtype=dtype)
    silent = engine.submit(PROMPTS[1], 5)
    chosen_only = engine.submit(PROMPTS[2], 5, logprobs=0)
    asked = engine.submit(PROMPTS[4], 5, logprobs=3, temperature=2, logit_bias={7: 3})
    engine.run()
    expected = output_logits(oracle, PROMPTS[4], asked.token_ids).log_softmax(-1)
    assert not silent.logprobs
    assert [len(entry.top_token_ids) for entry in chosen_only.logprobs] == [0] * 5
    for token_id, entry, row in zip(asked.token_ids, asked.logprobs, expected, strict=True):
        assert entry.logprob == pytest.approx(row[token_id].item(), abs=tolerance)
        assert entry.top_logprobs == pytest.approx(row.topk(3).values.tolist(), abs=tolerance)
        assert entry.top_logprobs == pytest.approx(
            row[list(entry.top_token_ids)].tolist(), abs=tolerance
        )
