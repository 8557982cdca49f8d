import statistics
from itertools import pairwise

import pytest

from chairlift.bench.workload import WORKLOADS, Filler, Workload, arrival_times, parse_length


def test_a_seed_fixes_the_tokens_and_never_the_lengths():
    lengths = WORKLOADS["chat"].lengths(96)
    first, again, other = (Filler(seed).requests(lengths) for seed in "aab")
    assert first == again != other
    for requests in first, other:
        assert [(len(r.prompt), r.max_tokens) for r in requests] == WORKLOADS["chat"].lengths(96)


@pytest.mark.parametrize(
    ("text", "least", "median", "most"),
    [("7", 7, 7, 7), ("uniform:10:30", 10, 20, 30), ("lognormal:20:2:90", 1, 20, 90)],
)
def test_lengths_follow_their_distribution(text, least, median, most):
    length = parse_length(text)
    drawn = [prompt for prompt, _ in Workload(1, 1, length, length).lengths(4000)]
    assert (min(drawn), max(drawn), str(length)) == (least, most, text)
    assert statistics.median(drawn) == pytest.approx(median, rel=0.1)


@pytest.mark.parametrize("text", ["", "0", "1.5", "uniform:9:3", "lognormal:9:nan:99", "normal:3"])
def test_a_bad_length_is_shown_the_forms(text):
    with pytest.raises(ValueError, match="uniform:LEAST:MOST"):
        parse_length(text)


@pytest.mark.parametrize("words", [False, True])
def test_prompts_share_the_prefix_and_no_more(words):
    requests = Filler("0", words=words).requests([(6, 1)] * 2, shared_prefix=20)
    first, second = (r.prompt.split() if words else r.prompt for r in requests)
    assert (len(first), first[:20]) == (26, second[:20])
    assert first[20:] != second[20:]


def test_ids_stay_inside_a_small_vocabulary():
    assert set(Filler("0", vocab_size=5).ids(500)) == set(range(5))


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2)])
def test_arrivals_offer_the_rate_with_the_burstiness(burstiness, variation):
    gaps = [b - a for a, b in pairwise(arrival_times(10_000, 50, burstiness))]
    assert statistics.fmean(gaps) == pytest.approx(1 / 50, rel=0.002)
    assert statistics.stdev(gaps) * 50 == pytest.approx(variation, rel=0.05)
