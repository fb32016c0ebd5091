"""The random operators: their distributions, fresh numbers in every run, and what a seed repeats."""

import itertools

import numpy as np

from harness import F32, Backend, model

COUNT = 40_000
# Five standard errors of a mean of `COUNT` values whose deviation is 1.
ERROR = 5 / COUNT**0.5


def draw(backend: Backend, node: str, runs: int = 1) -> list[np.ndarray]:
    session = backend.open(model("(float[n] x) => (float[n] y)", node))
    return [session.run(None, {"x": np.full(COUNT, 0.25, F32)})[0] for _ in range(runs)]


def test_normal_numbers_have_the_right_moments_and_are_independent(backend: Backend) -> None:
    runs = [(y - 3) / 2 for y in draw(backend, "y = RandomNormalLike<mean=3.0, scale=2.0, seed=1.0>(x)", runs=4)]
    for z, later in itertools.pairwise(runs):
        moments = [z.mean(), (z**2).mean(), (z**4).mean() / 10, (z * later).mean(), (z[1:] * z[:-1]).mean()]
        np.testing.assert_allclose(moments, [0, 1, 0.3, 0, 0], atol=1.5 * ERROR)


def test_uniform_numbers_fill_their_range_evenly(backend: Backend) -> None:
    (y,) = draw(backend, "y = RandomUniformLike<low=-2.0, high=6.0, seed=1.0>(x)")
    shares = np.histogram(y, bins=8, range=(-2, 6))[0] / COUNT
    assert shares.sum() == 1
    np.testing.assert_allclose(shares, 1 / 8, atol=ERROR / 3)


def test_only_a_seed_makes_sessions_agree(backend: Backend) -> None:
    for attribute, agree in [("<seed=7.0>", True), ("", False)]:
        first, second = (draw(backend, f"y = RandomUniformLike{attribute}(x)", runs=2) for _ in range(2))
        assert np.array_equal(first, second) == agree


def test_two_like_nodes_draw_different_numbers(backend: Backend) -> None:
    (y,) = draw(backend, "a = RandomNormalLike<seed=1.0>(x) b = RandomNormalLike<seed=1.0>(x) y = Mul(a, b)")
    assert abs(y.mean()) < ERROR


def test_bernoulli_and_dropout_follow_their_chances(backend: Backend) -> None:
    (ones,) = draw(backend, "y = Bernoulli<seed=1.0>(x)")
    (kept,) = draw(backend, 't = Constant<value=bool {1}>() y = Dropout<seed=1>(x, "", t)')
    assert (set(ones), set(kept)) == ({0, 1}, {0, 0.5})
    np.testing.assert_allclose([ones.mean(), kept.mean()], 0.25, atol=ERROR / 2)


def test_multinomial_follows_its_log_probabilities(backend: Backend) -> None:
    node = f"y = Multinomial<sample_size={COUNT}, seed=1.0>(x)"
    session = backend.open(model("(float[1,4] x) => (int32[1,n] y)", node))
    (y,) = session.run(None, {"x": np.array([[0, -np.inf, np.log(3), np.log(4)]], F32)})
    np.testing.assert_allclose(np.bincount(y[0]) / COUNT, [1 / 8, 0, 3 / 8, 4 / 8], atol=ERROR / 2)
