import pytest

from benchmarks.cpu_table.limits import Rates, Step, ideal_steps, limit
from benchmarks.cpu_table.race import parse_workload
from benchmarks.cpu_table.table import markdown
from chairlift.bench.workload import WORKLOADS
from gpu_worker.models.config import parse_config

SMOL_SHAPE = {
    "model_type": "llama",
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
ZEN_5 = Rates(bandwidth=43e9, floats=1032e9, int8=2003e9)


def test_a_shared_prefix_is_computed_once_and_read_once_a_step():
    assert list(ideal_steps(parse_workload("3/2/1/2/4"))) == [
        Step(tokens=5 + 1, sampled=2, pairs=15 + 5, context=4 + 2),
        Step(tokens=2, sampled=2, pairs=6 + 6, context=4 + 4),
        Step(tokens=1, sampled=1, pairs=5, context=5),
        Step(tokens=1, sampled=1, pairs=6, context=6),
    ]


@pytest.mark.parametrize(
    ("int8", "expected"), [(False, [1115, 157, 1243, 50]), (True, [1962, 310, 2153, 77])]
)
def test_limits_at_known_rates(int8, expected):
    config = parse_config(SMOL_SHAPE)
    limits = [limit(config, work, ZEN_5, int8) for work in WORKLOADS.values()]
    assert limits == pytest.approx(expected, rel=0.01)


def test_medians_are_compared_with_each_workloads_best_peer_at_the_same_precision():
    def turns(*pairs):
        return [{"a": a, "b": b} for a, b in pairs]

    default = {
        "Chairlift": turns((900, 30), (300, 10), (200, 31)),
        "One": turns((100, 60), (999, 60), (150, 60)),
        "Two": turns((120, 120), (120, 120), (120, 120)),
    }
    limits = {"default": {"a": 400, "b": 300}, "int8": {"a": 2000, "b": 600}}
    rounds = {"default": default, "int8": {"Chairlift": turns((500, 300))}}
    assert markdown(["a", "b"], limits, rounds).splitlines()[2:] == [
        "| default | Chairlift | 300 | 30.0 |",
        "| default | One | 150 | 60.0 |",
        "| default | Two | 120 | 120 |",
        "| default | Times the best peer | 2.00 | 0.25 |",
        "| default | Limit | 400 | 300 |",
        "| default | Share of the limit | 75% | 10% |",
        "| int8 | Chairlift | 500 | 300 |",
        "| int8 | Limit | 2,000 | 600 |",
        "| int8 | Share of the limit | 25% | 50% |",
    ]
