import time

import jax
import jax.numpy as jnp

from toolkit.run.compilation import COMPILE_EVENT, announce_compilations


def test_announce_compilations_names_function_before_it_finishes(capsys):
    messages = []

    def wait_for_message(event, value, **details):
        """JAX calls it at the start of the compilation, after the listener under test."""
        deadline = time.monotonic() + 60
        while event == COMPILE_EVENT and not any(messages) and time.monotonic() < deadline:
            time.sleep(0.1)
            messages.append(capsys.readouterr().err)

    def _add_one(x):
        return x + 1

    x = jnp.zeros(3)
    with announce_compilations(delay_seconds=0):
        jax.monitoring.register_scalar_listener(wait_for_message)
        jax.jit(_add_one)(x)
        jax.monitoring.unregister_scalar_listener(wait_for_message)
    assert "Compiling add_one..." in "".join(messages)


def test_announce_compilations_omits_fast_compilations(capsys):
    with announce_compilations(delay_seconds=600):
        jax.jit(lambda x: x + 2)(jnp.zeros(3))
    assert not capsys.readouterr().err
