import jax
import jax.numpy as jnp
import numpy as np
import optax


def fit_model(loss, model, steps, key, rate=1e-2):
    """Minimise `loss(model, target_network, key)`, and return the trained model."""
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))

    def step(carry, key):
        model, target, optimizer_state = carry
        updates, optimizer_state = optimizer.update(
            jax.grad(loss)(model, target, key), optimizer_state
        )
        model = optax.apply_updates(model, updates)
        return (model, optax.incremental_update(model, target, 0.05), optimizer_state), None

    carry = model, model, optimizer.init(model)
    return jax.lax.scan(step, carry, jax.random.split(key, steps))[0][0]


def draw(sampler, count, key):
    """Return `count` results of `sampler(key=...)`."""
    return np.asarray(jax.jit(jax.vmap(lambda k: sampler(key=k)))(jax.random.split(key, count)))


def perturb_weights(model, key, scale=0.3):
    """Add noise to every weight, so that zero-initialised layers affect the output."""
    leaves, tree = jax.tree.flatten(model)
    rng = np.random.default_rng(int(jax.random.bits(key)))
    noise = [scale * rng.standard_normal(leaf.shape, np.float32) for leaf in leaves]
    return tree.unflatten(
        [jnp.asarray(np.asarray(x) + n) for x, n in zip(leaves, noise, strict=True)]
    )


def count_parameters(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def assert_identical(left, right):
    assert jax.tree.structure(left) == jax.tree.structure(right)
    for a, b in zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True):
        np.testing.assert_array_equal(a, b)


def run_stepwise(stream, xs):
    """Return a stream's outputs, computed with one `step` per input."""
    return jax.lax.scan(lambda carry, x: stream.step(carry, x), stream.start(), xs)[1]
