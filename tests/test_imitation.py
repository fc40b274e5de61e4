import jax
import jax.numpy as jnp
import numpy as np
from helpers import fit_model

from toolkit.imitation import Discriminator


def train_discriminator(penalty, key):
    def compute_loss(model, _, key):
        expert, policy = jax.random.normal(key, (2, 512, 1))
        return model.loss(expert + 1, policy - 1, penalty, key=key)

    return jax.vmap(fit_model(compute_loss, Discriminator(1, (32,), key=key), 500, key))


def test_discriminator_learns_log_density_ratio_and_penalty_sets_unit_slope(key):
    xs = jnp.linspace(-1, 1, 5)[:, None]
    np.testing.assert_allclose(train_discriminator(0.0, key)(xs), 2 * xs[:, 0], atol=0.2)
    np.testing.assert_allclose(abs(np.diff(train_discriminator(10.0, key)(xs))), 0.5, atol=0.05)
