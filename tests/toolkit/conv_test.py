"""`quick_conv` against the stock convolution."""

import functools
import re
import warnings

from flax import nnx
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np
import pytest

from gradaccum import quick_conv
from gradaccum import value_and_grad
from helpers import gap

X = np.random.default_rng(0).normal(size=(4, 6, 2)).astype('f')
CHANNELS_LAST = 'b0f_0io->b0f'


def assert_same(function, *args):
  """Compares `function(conv, *args)` for the two, up to rounding."""
  ours, stock = (
    jax.jit(functools.partial(function, conv))(*args)
    for conv in (quick_conv, lax.conv_general_dilated)
  )
  for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(stock), strict=True):
    assert a.dtype == b.dtype
    assert gap(a, b) < 2e-6 * np.abs(b).max()


@pytest.mark.parametrize('seed', range(9))
def test_any_rank_layout_stride_dilation_and_groups(seed):
  rng, rank = np.random.default_rng(seed), 1 + seed % 3
  groups, batch_groups = [(1, 1), (2, 1), (1, 2)][seed // 3]
  strides, rhs_dilation = rng.integers(1, 3, (2, rank)).tolist()
  lhs_dilation = rng.choice([1, 3], rank).tolist()  # 2 could give only zeros.
  padding = rng.integers(0, 3, (rank, 2)).tolist()
  layouts = tuple(
    ''.join(rng.permutation([*axes, *'012'[:rank]]))
    for axes in ('NC', 'IO', 'NC')
  )

  def draw(layout, sizes):
    return rng.normal(size=[sizes[axis] for axis in layout]).astype('f')

  x = draw(layouts[0], {'N': 4, 'C': 3 * groups, '0': 7, '1': 6, '2': 5})
  kernel = draw(layouts[1], {'I': 3, 'O': 4, '0': 3, '1': 2, '2': 1})

  def both_ways(conv, x, kernel):
    y, backward = jax.vjp(
      lambda x, kernel: conv(
        x,
        kernel,
        strides,
        padding,
        lhs_dilation,
        rhs_dilation,
        layouts,
        groups,
        batch_groups,
      ),
      x,
      kernel,
    )
    return y, backward(y)

  assert_same(both_ways, x, kernel)


@pytest.mark.parametrize(
  'transform',
  [
    jax.jacfwd,
    jax.hessian,
    lambda f: lambda w: jax.vmap(jax.grad(f))(jnp.stack([w, 2 * w])),
  ],
)
def test_other_transforms(transform):
  def function(conv, kernel):
    return transform(lambda w: (conv(X, w, (1,), 'SAME') ** 2).sum())(kernel)

  assert_same(function, np.linspace(-1, 2, 12, dtype='f').reshape(1, 6, 2))


def lowered(conv, platform):
  """Two layers of `nnx.Conv` in a scan, since the first skips a gradient."""
  layer = functools.partial(
    nnx.Conv, 2, 2, (3,), conv_general_dilated=conv, rngs=nnx.Rngs(0)
  )
  step = jax.jit(value_and_grad(lambda m, x: (m(x).sum(), len(x), ()), 2))
  with warnings.catch_warnings(action='ignore', category=RuntimeWarning):
    traced = step.trace(nnx.Sequential(layer(), layer()), X)
  return traced.lower(lowering_platforms=(platform,))


def layouts_in(program):
  return set(re.findall(r'dim_labels=([\w>-]+)', program.as_text('hlo')))


def test_a_cpu_gets_only_channels_last_convolutions():
  assert layouts_in(lowered(quick_conv, 'cpu')) == {CHANNELS_LAST}
  assert layouts_in(lowered(lax.conv_general_dilated, 'cpu')) > {CHANNELS_LAST}


@pytest.mark.parametrize('platform', ['cuda', 'tpu'])
def test_an_accelerator_gets_the_stock_ones(platform):
  ours = lowered(quick_conv, platform)
  stock = lowered(lax.conv_general_dilated, platform)
  assert layouts_in(ours) == layouts_in(stock)
  assert len({x.as_text().count('barrier') for x in (ours, stock)}) == 1
