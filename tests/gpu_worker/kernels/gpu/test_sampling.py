import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from chairlift.wire import MAX_LOGIT_BIASES
from gpu_worker.kernels.cases import index_tensors, make_tables
from gpu_worker.kernels.gpu.kernels import TritonKernels
from gpu_worker.kernels.reference import Kernels
from tests.gpu_worker.kernels.gpu.cases import DEVICE, DTYPES
from tests.support import sampling

KERNELS = TritonKernels(DEVICE, torch.float32)


def assert_draws_as_twin(logits, row_settings):
    """Every row gets the same `logits`, and a seed of its own."""
    count = len(row_settings)
    seeded = [{"seed": seed} | row for seed, row in enumerate(row_settings)]
    (rows,) = index_tensors(DEVICE, list(range(count)))
    logits = logits.repeat(count, 1).to(DEVICE)
    actual, expected = (
        kernels.sample(logits, rows, rows, make_tables(seeded, logits.shape[1], DEVICE)).tolist()
        for kernels in (KERNELS, Kernels(DEVICE, torch.float32))
    )
    assert actual == expected
    return actual


def noise(size):
    return torch.randn(size, generator=torch.Generator().manual_seed(0))


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    st.lists(sampling.row_settings, min_size=1, max_size=3),
    st.integers(sampling.MIN_VOCAB_SIZE, 300) | st.sampled_from([4096, 4097, 9000]),
    st.sampled_from(DTYPES),
)
def test_equals_its_twin(row_settings, vocab_size, dtype):
    sampling.assert_samples_as_twin(KERNELS, row_settings, vocab_size, dtype, num_steps=2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_that_are_not_finite_fail_their_own_row():
    sampling.assert_bad_logits_fail_their_own_row(KERNELS)


def test_a_real_vocabulary():
    row = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "logit_bias": {128_255: 3}}
    assert_draws_as_twin(noise(128_256).bfloat16(), [row])


def test_filters_that_keep_more_groups_than_one_turn_reads():
    rows = [{"top_k": 3000, "top_p": 0.5}, {"top_p": 0.1}, {"min_p": 0.6}]
    assert_draws_as_twin(noise(20_000), [row | {"temperature": 5} for row in rows])


@pytest.mark.parametrize("offset", [0, -1, -3])
@pytest.mark.parametrize("row", [{"top_k": 2}, {"top_p": 0.3}, {"min_p": 0.9}])
def test_tokens_that_tie_stay_together(row, offset):
    logits = torch.full((400,), -50.0)
    logits[[399, 5, 130, 131, 260, 6]] = torch.tensor([1.0, 0, 0, 0, -1, -1]) + offset
    drawn = assert_draws_as_twin(logits, [row | {"temperature": 10}] * 6)
    assert len(set(drawn)) > 1
    assert set(drawn) <= {399, 5, 130, 131}


def test_greedy_takes_the_first_of_equals():
    logits = torch.zeros(5000)
    logits[[4500, 201, 200]] = 1
    assert assert_draws_as_twin(logits, [{}]) == [200]


def test_fewer_possible_tokens_than_top_k():
    logits = torch.full((300,), -torch.inf)
    logits[[3, 290]] = 0
    assert_draws_as_twin(logits, [{"temperature": 1, "top_k": 9, "top_p": 0.9}] * 2)


def test_the_extremes_of_each_setting():
    rows = [
        {"temperature": 1e-5, "top_k": 5, "top_p": 0.5},
        {"temperature": 1e6, "top_k": 5},
        {"temperature": 1, "min_p": 1},
        {"temperature": 1, "repetition_penalty": 1e-6, "top_k": 299},
        {"temperature": 1, "repetition_penalty": 1e6, "top_p": 0.004},
    ]
    assert_draws_as_twin(4 * noise(300), rows)


def test_a_full_table_of_biases_across_programs():
    biases = {8 * entry: entry / 16 for entry in range(MAX_LOGIT_BIASES)}
    rows = [{"logit_bias": biases}, {"logit_bias": {3: 9, 8000: 8}, "frequency_penalty": 2}]
    assert assert_draws_as_twin(torch.zeros(8200), rows) == [8184, 8000]


def test_no_rows():
    (rows,) = index_tensors(DEVICE, [])
    logits = torch.empty(0, 100, device=DEVICE)
    assert KERNELS.sample(logits, rows, rows, make_tables([{}], 100, DEVICE)).shape == (0,)
