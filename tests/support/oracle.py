"""What transformers computes, to compare with."""

import random

import torch


def random_prompts(lengths, vocab_size=256, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(vocab_size), k=length) for length in lengths]


@torch.no_grad()
def output_logits(oracle, prompt, output):
    """The oracle's logits at each of the output's tokens, given those before it."""
    return oracle(torch.tensor([[*prompt, *output[:-1]]])).logits[0, len(prompt) - 1 :]


def assert_greedy(oracle, prompts, outputs, num_tokens):
    """Each token is the oracle's top one, which makes the output its greedy output."""
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output) == num_tokens
        assert output == output_logits(oracle, prompt, output).argmax(-1).tolist()
