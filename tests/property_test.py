"""Every strategy against a plain `jax.grad` of the whole batch."""

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import helpers

hypothesis = pytest.importorskip('hypothesis')
st = hypothesis.strategies

# A large epsilon keeps Adam from blowing rounding up, and from hiding scale.
LINKS = {
  'clip': optax.clip_by_global_norm(0.5),
  'decay': optax.add_decayed_weights(0.1),
  'momentum': optax.trace(0.9),
  'adam': optax.scale_by_adam(eps=0.1),
  'schedule': optax.scale_by_schedule(lambda n: 1 / (n + 1)),
}


def loss_fn(model, batch):
  x, y, count = batch['x'], batch['y'], batch['mask']
  return (count * (jnp.tanh(model(x))[:, 0] - y) ** 2).sum(), count.sum(), ()


@jax.jit
@jax.grad
def reference_gradient(params, x, y, count):
  predictions = jnp.tanh(x @ params['kernel'][:, 0] + params['bias'][0])
  return jnp.average(jnp.square(predictions - y), weights=count)


@hypothesis.seed(0)
@hypothesis.settings(max_examples=12, deadline=None, database=None)
@hypothesis.given(
  k=st.integers(1, 5),
  rows=st.integers(1, 3),
  draw=st.data(),
  links=st.lists(st.sampled_from(list(LINKS)), max_size=3, unique=True),
)
def test_updates_equal_the_whole_batchs(k, rows, links, draw):
  tx = optax.chain(*map(LINKS.get, links), optax.scale(-0.3))
  rng, size = np.random.default_rng(k), k * rows
  counts = st.lists(
    st.sampled_from([1, 0, 0.01, 0.5, 7]), min_size=size, max_size=size
  ).filter(any)
  batches = [
    (
      rng.normal(size=(size, 2)).astype('f'),
      rng.random(size, 'f'),
      np.float32(draw.draw(counts)),
    )
    for _ in range(3)
  ]
  model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))

  params = {'bias': model.bias[...], 'kernel': model.kernel[...]}
  opt_state = tx.init(params)
  for batch in batches:
    change, opt_state = tx.update(
      reference_gradient(params, *batch), opt_state, params
    )
    params = optax.apply_updates(params, change)

  for name in helpers.ALL:
    steps = helpers.Steps(name, loss_fn, tx, k, model)
    for batch in batches:
      steps(dict(zip(('x', 'y', 'mask'), batch, strict=True)))
    assert helpers.gap(steps.state, (opt_state, params)) < 5e-6, name
