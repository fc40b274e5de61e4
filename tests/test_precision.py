"""Where rounding would matter, no product uses an accelerator's default precision."""

import jax
import jax.numpy as jnp
import pytest

from toolkit.blr import Posterior
from toolkit.critics import TwoHot
from toolkit.novelty import E3B, NGU
from toolkit.sf import compute_second_moment

FUNCTIONS = {
    "posterior": lambda xs: Posterior.prior(3).update(xs[0], 1.0).sample(key=jax.random.key(0)),
    "two_hot": lambda xs: jax.vmap(TwoHot(-1.0, 1.0, 3).decode)(xs),
    "ngu": lambda xs: NGU(3, 4, 2)(xs),
    "e3b": lambda xs: E3B(3)(xs),
    "compute_second_moment": compute_second_moment,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_matrix_products_request_highest_precision(name):
    program = jax.jit(FUNCTIONS[name]).lower(jnp.ones((5, 3))).as_text()
    assert all("HIGHEST" in line for line in program.splitlines() if "dot_general" in line)
    assert name in ("posterior", "two_hot", "ngu") or "dot_general" in program  # those have none
