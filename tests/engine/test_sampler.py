from collections import Counter

import numpy as np
import pytest

from rabbet import BackendError
from rabbet._core.options import Sampling
from rabbet._engine.sampler import Sampler, score

LOGITS = np.log(np.array([0.5, 0.25, 0.15, 0.07, 0.03], np.float32))


def shares(allowed=None, **options):
    sampler = Sampler(Sampling(**{"temperature": 1, "min_p": 0, "seed": 1, **options}), [])
    counts = Counter(sampler.pick(LOGITS, allowed) for _ in range(3000))
    return [counts[token] / 3000 for token in range(5)]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [50, 25, 15, 7, 3]),
        ({"temperature": 0}, [1, 0, 0, 0, 0]),
        ({"temperature": 0.5}, [2500, 625, 225, 49, 9]),
        ({"top_k": 2}, [50, 25, 0, 0, 0]),
        ({"top_p": 0.8}, [50, 25, 15, 0, 0]),
        ({"top_p": 0}, [1, 0, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [50, 25, 0, 0, 0]),
        ({"min_p": 0.1}, [50, 25, 15, 7, 0]),
        ({"min_p": 0.4, "top_p": 0.95}, [50, 25, 0, 0, 0]),
        ({"logit_bias": {0: -100, 4: float(np.log(10))}}, [0, 25, 15, 7, 30]),
        ({"allowed": np.array([False, False, False, True, True])}, [0, 0, 0, 7, 3]),
    ],
)
def test_tokens_come_as_often_as_the_options_say(options, weights):
    observed = shares(**options)
    assert observed == pytest.approx([weight / sum(weights) for weight in weights], abs=0.03)
    assert [share > 0 for share in observed] == [weight > 0 for weight in weights]


@pytest.mark.parametrize(
    ("options", "prompt", "output", "expected"),
    [
        ({"repetition_penalty": 2.1}, [0], [], 1),
        ({"repetition_penalty": 1.9}, [0], [], 0),
        ({"repetition_penalty": 2.1}, [0] + [4] * 64, [], 0),
        ({"presence_penalty": 0.8}, [0], [], 0),
        ({"presence_penalty": 0.8}, [], [0], 1),
        ({"presence_penalty": 0.4}, [], [0, 0], 0),
        ({"frequency_penalty": 0.4}, [], [0, 0], 1),
    ],
)
def test_penalties(options, prompt, output, expected):
    assert Sampler(Sampling(temperature=0, **options), prompt).pick(LOGITS, output=output) == expected


def test_a_token_counts_once_towards_the_penalties_and_not_at_all_once_it_is_rolled_back():
    sampler = Sampler(Sampling(temperature=0, frequency_penalty=0.4), [])
    assert [sampler.pick(LOGITS, output=output) for output in ([0], [0], [0, 0])] == [0, 0, 1]
    sampler.reset()
    assert sampler.pick(LOGITS, output=[0, 4]) == 0


def plain_chances(logits, allowed, options):
    """The definition: sort, and cut."""
    weights = np.exp((logits.astype(float) - logits[allowed].max()) / options.temperature) * allowed
    ranked = np.sort(weights)[::-1][: options.top_k or None]
    nucleus = ranked[ranked.cumsum() - ranked < options.top_p * ranked.sum()]
    weights[weights < max(nucleus[-1], options.min_p)] = 0
    return weights / weights.sum()


@pytest.mark.parametrize("share", [0.3, 0.9])
@pytest.mark.parametrize(
    ("spread", "top_k", "top_p", "min_p"),
    [(1, 0, 1, 0), (1, 0, 0.9, 0), (3, 0, 0.9, 0), (2, 0, 0.5, 0.05), (1, 50, 0.7, 0), (3, 200, 0.8, 0.02)],
)
def test_a_broad_distribution_is_that_of_sorting_and_cutting(share, spread, top_k, top_p, min_p):
    random, draws = np.random.default_rng(0), 1500
    logits, allowed = spread * random.standard_normal(3000, np.float32), random.random(3000) < share
    options = Sampling(top_k=top_k, top_p=top_p, min_p=min_p, seed=1)
    sampler, chances = Sampler(options, []), plain_chances(logits, allowed, options)
    seen = np.bincount([sampler.pick(logits, allowed) for _ in range(draws)], minlength=3000) / draws
    assert not seen[chances == 0].any()
    assert seen[chances > 10 / draws].all()
    for order in (np.arange(3000), np.argsort(chances)):
        assert abs((seen - chances)[order].cumsum()).max() < 2 / draws**0.5  # Kolmogorov's test


def test_a_pick_takes_one_random_number_however_often_top_p_refuses():
    options, flat = Sampling(top_p=0.3, min_p=0, seed=1), np.linspace(0, 1, 50, dtype=np.float32)
    one, other = Sampler(options, []), Sampler(options, [])
    for _ in range(20):
        one.pick(flat), other.pick(flat[:1])
    assert [one.pick(flat) for _ in range(20)] == [other.pick(flat) for _ in range(20)]


def test_a_seed_repeats_and_zero_is_a_seed():
    assert shares(seed=0) == shares(seed=0) != shares(seed=-1)


def test_suppressed_tokens_stay_out_whatever_the_bias():
    assert Sampler(Sampling(temperature=0, logit_bias={0: 100}), [], suppressed=[0]).pick(LOGITS) == 1


def test_an_empty_mask_gives_no_token():
    assert Sampler(Sampling(), []).pick(LOGITS, np.zeros(5, bool)) is None


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(BackendError, match="not a number"):
        Sampler(Sampling(), []).pick(np.array([0, np.nan], np.float32))


def test_scores_are_finite_log_probabilities():
    scores = score(np.append(LOGITS + 7, -np.inf).astype(np.float32), [5], 2)
    assert scores.logprob == -9999
    assert scores.top == [(0, pytest.approx(np.log(0.5), 1e-4)), (1, pytest.approx(np.log(0.25), 1e-4))]
