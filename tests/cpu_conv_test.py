"""The CPU's convolution and pooling against the stock ones."""

from flax import nnx
import jax
import numpy as np
import pytest

from support import cpu_conv


def assert_same(ours, stock, *shapes):
  rng = np.random.default_rng(0)
  args = [rng.normal(size=shape).astype('f') for shape in shapes]
  cotangent = rng.normal(size=jax.eval_shape(stock, *args).shape).astype('f')

  def both_ways(function, *args):
    y, backward = jax.vjp(function, *args)
    return y, *backward(cotangent)

  run = jax.jit(both_ways, static_argnums=0)
  for a, b in zip(run(ours, *args), run(stock, *args), strict=True):
    np.testing.assert_allclose(a, b, atol=2e-6 * np.abs(b).max())


@pytest.mark.parametrize(
  'shape', [(2, 28, 28, 1), (2, 14, 14, 32), (1, 5, 4, 3), (3, 2, 7, 2)]
)
def test_convolution_forward_and_backward(shape):
  assert_same(
    lambda x, w: cpu_conv.conv(
      x,
      w,
      (1, 1),
      'SAME',
      lhs_dilation=(1, 1),
      rhs_dilation=(1, 1),
      dimension_numbers=('NHWC', 'HWIO', 'NHWC'),
    ),
    lambda x, w: jax.lax.conv_general_dilated(
      x, w, (1, 1), 'SAME', dimension_numbers=('NHWC', 'HWIO', 'NHWC')
    ),
    shape,
    (3, 3, shape[-1], 6),
  )


@pytest.mark.parametrize('shape', [(2, 6, 4, 3), (2, 7, 5, 3)])
def test_pooling_forward_and_backward(shape):
  assert_same(
    cpu_conv.avg_pool2x2, lambda x: nnx.avg_pool(x, (2, 2), (2, 2)), shape
  )


@pytest.mark.parametrize(
  'options',
  [
    {'kernel_size': (5, 5)},
    {'strides': 2},
    {'padding': 'VALID'},
    {'kernel_dilation': 2},
    {'input_dilation': 2, 'padding': 1},
    {'feature_group_count': 2},
  ],
)
def test_other_convolutions_are_the_stock_ones(options):
  ours, stock = (
    nnx.Conv(
      2,
      2,
      **{'kernel_size': (3, 3), **options},
      rngs=nnx.Rngs(0),
      conv_general_dilated=conv,
    )(np.ones((1, 8, 8, 2), 'f'))
    for conv in (cpu_conv.conv, jax.lax.conv_general_dilated)
  )
  np.testing.assert_array_equal(ours, stock)
