"""JAX 0.7.2 multiplies by stale weights on a CPU, unless it is guarded."""

import jax
import pytest

import helpers

# Doubles the weights in place, which should double the product.
REPRODUCER = """
import jax, jax.numpy as jnp
product = jax.jit(lambda x, w: x @ w)
x, w = jnp.ones((32, 3136)), jnp.ones((3136, 256)) + 0
before = float(product(x, w)[0, 0])
w = jax.jit(lambda w: w + 1, donate_argnums=0)(w)
print(float(product(x, w)[0, 0]) / before)
"""


def run(code):
  return helpers.python('-c', code, XLA_FLAGS='', JAX_PLATFORMS='cpu')


def test_weights_changed_in_place_are_seen():
  result = run(f'import gradaccum\n{REPRODUCER}')
  assert (result.stdout, result.stderr) == ('2.0\n', '')


@pytest.mark.skipif(jax.__version__ != '0.7.2', reason='needs JAX 0.7.2')
def test_a_guard_that_comes_too_late_warns():
  assert 'outdated weights' in run(f'{REPRODUCER}\nimport gradaccum').stderr
