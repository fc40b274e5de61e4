"""The batch loss that TD-Aug's flow models share."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray


def make_mean_loss(*batch: Array, key: PRNGKeyArray) -> Callable[[Any], Array]:
    """Build the batch loss of a network that has a `loss(*example, key=key)` method.

    Args:
        batch: That method's positional arguments, each with a leading batch axis.
        key: Random key.

    Returns:
        A function from a stage's model, whose `model` is the network, to its mean loss.
    """
    keys = jax.random.split(key, len(batch[0]))
    return lambda trained: jax.vmap(trained.model.loss)(*batch, key=keys).mean()
