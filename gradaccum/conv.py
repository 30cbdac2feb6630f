"""A convolution whose gradient stays quick inside a loop on a CPU.

In a loop, XLA's CPU back end is quick only at channels-last convolutions, and
the two of the backward pass have other layouts. JAX gets those two by
transposing the derivative. So we state the derivative in the layouts whose
transposes are channels-last. The result is the same, in every mode.

This file needs only JAX, and can be copied out alone.
"""

from collections.abc import Callable, Sequence
import functools
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
import numpy as np

# A convolution with all its options bound, except for the layouts.
_Conv = Callable[[lax.ConvDimensionNumbers, jax.Array, jax.Array], jax.Array]


class _Layouts(NamedTuple):
  """Orders of axes, as in 'NHWC' or 'HWIO'. A star is all the spatial axes."""

  input: str
  kernel: str
  output: str


_FOR_INPUT_GRADIENT = _Layouts(input='N*C', kernel='*OI', output='N*C')
_FOR_KERNEL_GRADIENT = _Layouts(input='C*N', kernel='I*O', output='*NC')


def quick_conv(
  lhs: jax.Array,
  rhs: jax.Array,
  window_strides: Sequence[int],
  padding: str | Sequence[tuple[int, int]],
  lhs_dilation: Sequence[int] | None = None,
  rhs_dilation: Sequence[int] | None = None,
  dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
  *args: Any,
  **options: Any,
) -> jax.Array:
  """Stands in for `lax.conv_general_dilated`, and takes the same arguments.

  Use it as `nnx.Conv(..., conv_general_dilated=quick_conv)`. Accelerators run
  the stock operation.
  """

  def conv(
    dimensions: lax.ConvDimensionNumbers, inputs: jax.Array, kernel: jax.Array
  ) -> jax.Array:
    return lax.conv_general_dilated(
      inputs,
      kernel,
      window_strides,
      padding,
      lhs_dilation,
      rhs_dilation,
      dimensions,
      *args,
      **options,
    )

  given = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)

  def stock_conv(inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    return conv(given, inputs, kernel)

  if options.get('out_sharding') is not None:  # It holds for one layout only.
    return stock_conv(lhs, rhs)

  def conv_in(
    layouts: _Layouts, inputs: jax.Array, kernel: jax.Array
  ) -> jax.Array:
    on_cpu = functools.partial(_conv_in_layouts, conv, given, layouts)
    return lax.platform_dependent(
      inputs, kernel, cpu=on_cpu, default=stock_conv
    )

  custom_conv = jax.custom_jvp(stock_conv)

  def derivative(
    operands: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
  ) -> tuple[jax.Array, jax.Array]:
    """The product rule, without the term of an operand that is constant."""
    inputs, kernel = operands
    inputs_tangent, kernel_tangent = tangents

    terms = []
    if not isinstance(inputs_tangent, SymbolicZero):
      terms.append(conv_in(_FOR_INPUT_GRADIENT, inputs_tangent, kernel))
    if not isinstance(kernel_tangent, SymbolicZero):
      terms.append(conv_in(_FOR_KERNEL_GRADIENT, inputs, kernel_tangent))
    return custom_conv(inputs, kernel), functools.reduce(lax.add, terms)

  custom_conv.defjvp(derivative, symbolic_zeros=True)
  return custom_conv(lhs, rhs)


def _conv_in_layouts(
  conv: _Conv,
  given: lax.ConvDimensionNumbers,
  layouts: _Layouts,
  inputs: jax.Array,
  kernel: jax.Array,
) -> jax.Array:
  """Convolves in `layouts`. The operands and result have the `given` ones."""
  spatial_axes = '0123456789'[: inputs.ndim - 2]
  spelled_out = (
    layouts.input.replace('*', spatial_axes),
    layouts.kernel.replace('*', spatial_axes),
    layouts.output.replace('*', spatial_axes),
  )
  wanted = lax.conv_dimension_numbers(inputs.shape, kernel.shape, spelled_out)

  # The barriers keep XLA from folding the transposes back into the convolution.
  inputs = _move_axes(inputs, given.lhs_spec, wanted.lhs_spec)
  inputs = lax.optimization_barrier(inputs)
  kernel = _move_axes(kernel, given.rhs_spec, wanted.rhs_spec)
  kernel = lax.optimization_barrier(kernel)

  output = conv(wanted, inputs, kernel)
  output = lax.optimization_barrier(output)
  return _move_axes(output, wanted.out_spec, given.out_spec)


def _move_axes(
  array: jax.Array, sources: Sequence[int], destinations: Sequence[int]
) -> jax.Array:
  """Moves axis `sources[i]` to `destinations[i]`, for each i."""
  return lax.transpose(array, [sources[i] for i in np.argsort(destinations)])
