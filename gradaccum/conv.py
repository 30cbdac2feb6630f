"""A convolution whose gradient stays quick inside a loop on a CPU.

In a loop, XLA's CPU back end is quick only at channels-last convolutions, and
the two of the backward pass have other layouts. JAX gets those two by
transposing the derivative. So we state the derivative in the layouts whose
transposes are channels-last. The result is the same, in every mode.
"""

from collections.abc import Callable, Sequence
import functools
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
import numpy as np

# The layouts of the input, kernel and output, as in 'NHWC' or 'HWIO'. The star
# stands for all the spatial axes.
_FOR_INPUT = 'N*C', '*OI', 'N*C'
_FOR_KERNEL = 'C*N', 'I*O', '*NC'


def quick_conv(
  lhs: jax.Array,
  rhs: jax.Array,
  window_strides: Sequence[int],
  padding: Any,
  lhs_dilation: Sequence[int] | None = None,
  rhs_dilation: Sequence[int] | None = None,
  dimension_numbers: Any = None,
  *args: Any,
  **options: Any,
) -> jax.Array:
  """Stands in for `lax.conv_general_dilated`, and takes the same arguments.

  Use it as `nnx.Conv(..., conv_general_dilated=quick_conv)`. Accelerators run
  the stock operation.
  """

  def conv(layout: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    return lax.conv_general_dilated(
      x,
      kernel,
      window_strides,
      padding,
      lhs_dilation,
      rhs_dilation,
      layout,
      *args,
      **options,
    )

  given = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
  stock = functools.partial(conv, given)
  if options.get('out_sharding') is not None:  # It holds for one layout only.
    return stock(lhs, rhs)

  def term(layouts: Sequence[str], x: jax.Array, kernel: jax.Array) -> Any:
    rearranged = functools.partial(_rearranged, conv, given, layouts)
    return lax.platform_dependent(x, kernel, cpu=rearranged, default=stock)

  def derivative(inputs: Any, changes: Any) -> Any:
    (x, kernel), (x_change, kernel_change) = inputs, changes
    terms = []
    if not isinstance(x_change, SymbolicZero):
      terms.append(term(_FOR_INPUT, x_change, kernel))
    if not isinstance(kernel_change, SymbolicZero):
      terms.append(term(_FOR_KERNEL, x, kernel_change))
    return quick(x, kernel), functools.reduce(lax.add, terms)

  quick = jax.custom_jvp(lambda x, kernel: stock(x, kernel))
  quick.defjvp(derivative, symbolic_zeros=True)
  return quick(lhs, rhs)


def _rearranged(
  conv: Callable,
  given: Any,
  layouts: Sequence[str],
  x: jax.Array,
  kernel: jax.Array,
) -> jax.Array:
  """Convolves in `layouts`; the operands and result have the `given` ones."""
  space = '0123456789'[: x.ndim - 2]
  wanted = lax.conv_dimension_numbers(
    x.shape, kernel.shape, tuple(s.replace('*', space) for s in layouts)
  )

  def move(array: jax.Array, old: Sequence[int], new: Sequence[int]) -> Any:
    return lax.transpose(array, tuple(old[i] for i in np.argsort(new)))

  # The barriers keep XLA from folding the transposes back into the convolution.
  x = lax.optimization_barrier(move(x, given.lhs_spec, wanted.lhs_spec))
  kernel = lax.optimization_barrier(
    move(kernel, given.rhs_spec, wanted.rhs_spec)
  )
  y = lax.optimization_barrier(conv(wanted, x, kernel))
  return move(y, wanted.out_spec, given.out_spec)
