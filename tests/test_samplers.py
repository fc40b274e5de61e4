import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from toolkit.errors import InputError
from toolkit.samplers import GeometricFuture, UniformFuture, geometric

SAMPLE_COUNT = 200_000


def assert_frequencies(sampler, probabilities, key):
    """Sample from index 10, in an episode with as many later steps as there are probabilities."""
    indices = jnp.full(SAMPLE_COUNT, 10)
    futures = jax.jit(sampler)(indices, indices + len(probabilities), key=key)
    assert (
        chisquare(np.bincount(futures - 11), SAMPLE_COUNT * np.array(probabilities)).pvalue > 1e-3
    )


def test_uniform_future_frequencies_are_equal(key):
    assert_frequencies(UniformFuture(), [0.2] * 5, key)


def test_geometric_future_clips_tail_to_last_index(key):
    assert_frequencies(GeometricFuture(0.7), [0.3, 0.3 * 0.7, 0.3 * 0.7**2, 0.7**3], key)


@pytest.mark.parametrize("discount", [0.0, 0.5, 0.99, 0.99999])
def test_geometric_mean_is_the_horizon(discount, key):
    offsets = np.asarray(geometric(discount, (SAMPLE_COUNT,), key=key))
    assert offsets.min() >= 1
    assert offsets.mean() == pytest.approx(1 / (1 - discount), rel=0.01)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    index=st.integers(0, 10**8),
    remaining=st.integers(0, 1000),
    discount=st.floats(0, 1, exclude_max=True),
    seed=st.integers(0, 1000),
)
def test_future_samplers_return_later_index_in_same_episode(index, remaining, discount, seed):
    indices = jnp.full(64, index)
    for sampler in (UniformFuture(), GeometricFuture(discount)):
        offsets = sampler(indices, indices + remaining, key=jax.random.key(seed)) - index
        assert min(remaining, 1) <= offsets.min() and offsets.max() <= remaining


@pytest.mark.parametrize("discount", [-0.1, 1.0, float("nan")])
def test_geometric_future_rejects_invalid_discount(discount):
    with pytest.raises(InputError, match="discount"):
        GeometricFuture(discount)


@pytest.mark.parametrize(("discount", "expected"), [(0.0, 1), (1.0, 2**30), (1 - 1e-15, 2**30)])
def test_geometric_handles_extreme_discounts(discount, expected, key):
    assert geometric(discount, (100,), key=key).tolist() == [expected] * 100


@pytest.mark.parametrize("discount", [-0.1, 1.1, np.nan])
def test_geometric_rejects_invalid_discount(discount, key):
    with pytest.raises(InputError, match=r"discount must be in \[0, 1\]"):
        geometric(discount, key=key)
