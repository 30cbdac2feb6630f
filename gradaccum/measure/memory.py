"""Bytes on one device: of arrays, and what XLA says that a step needs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
import contextlib
import dataclasses
import math
from typing import Any, NamedTuple
import warnings

from absl import logging
from flax import nnx
import jax
from jax.experimental.compilation_cache import compilation_cache
import numpy as np

from gradaccum.measure import gpus

MIB = 2**20
Tree = Any  # Any pytree, NNX objects included. JAX has no type for one.
DType = Any  # NumPy's, or one of JAX's own, such as a random key's.
Jitted = Callable[..., Tree]  # From `jax.jit`, `nnx.jit` or `eqx.filter_jit`.

_NO_BFLOAT16 = (
  'This GPU has no bfloat16 matrix products: they came with Ampere, and a T4 '
  'is older. Compute in float32, or in float16 with float32 weights '
  'and loss scaling (docs/recipes.md), or use an L4, an A100 or an H100.'
)
_NO_ROOM_TO_COMPILE = (
  "A TPU's compiler refuses a step that doesn't fit, and a real GPU's needs "
  'memory to try kernels. To see what fills the step, size it elsewhere: with '
  "gpu='h100', or under JAX_PLATFORMS=cpu."
)


class Shard(NamedTuple):
  """What one device holds of an array."""

  shape: tuple[int, ...]  # Without axes of length 1, which XLA adds and drops.
  dtype: DType
  size: int  # In bytes.


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
  """The bytes that one call of a jitted function holds on one device."""

  device: str  # Such as 'one T4'.
  arguments: int
  results: int  # Without those that overwrite a donated argument.
  temporaries: int

  @property
  def peak(self) -> int:
    return self.arguments + self.results + self.temporaries


def peak_of(program: Jitted, *args: Tree, gpu: str | None = None) -> int | None:
  """Returns the bytes that one call of a jitted function holds at once.

  This is XLA's estimate. It compiles the function, but doesn't run it. The
  answer is None if XLA gives no sizes, or seems to lack the memory to compile.
  """
  try:
    call = size(lower(program, args, {}, gpu), args, gpu)
  except jax.errors.JaxRuntimeError as error:
    if not is_out_of_memory(error):
      raise
    logging.warning('XLA could not compile a step to size it: %s', error)
    return None
  return call.peak if call else None


def lower(
  step: Jitted,
  args: Sequence[Tree],
  kwargs: Mapping[str, Tree],
  gpu: str | None,
) -> jax.stages.Lowered:
  """Traces a step from `jax.jit`, `nnx.jit` or Equinox's `filter_jit`."""
  if not callable(step) or not hasattr(step, 'lower'):
    raise TypeError(
      f'{getattr(step, "__name__", type(step).__name__)} is not '
      'a jitted function. Pass what jax.jit, nnx.jit or '
      'eqx.filter_jit returned, and then all of its arguments.'
    )

  with contextlib.ExitStack() as stack:
    if gpu is not None:
      args, kwargs = _shapes_on(gpu, (args, kwargs))
      mesh = jax.sharding.get_abstract_mesh()
      if not mesh.empty:
        stack.enter_context(jax.set_mesh(gpus.mesh_like(mesh, gpu)))
      stack.enter_context(warnings.catch_warnings())
      warnings.filterwarnings('ignore', 'On a CPU')

    traced = step.trace(*args, **kwargs) if hasattr(step, 'trace') else None
    if gpu is not None:  # Only now, since tracing may run small operations.
      stack.enter_context(jax.default_device(gpus.devices(gpu)[0]))
    if traced:
      lowered = traced.lower()
    else:
      lowered = _lower_equinox(step.lower, (args, kwargs))
  return getattr(lowered, 'lowered', lowered)  # NNX and Equinox wrap JAX's.


def _shapes_on(gpu: str, tree: Tree) -> Tree:
  """Replaces arrays with shapes, which are sharded over as many GPUs."""

  def move_array(array: Tree) -> Tree:
    sharding = getattr(array, 'sharding', None)
    if not sharding:
      return array
    on_gpus = None
    if isinstance(sharding, jax.NamedSharding):
      mesh = gpus.mesh_like(sharding.mesh, gpu)
      on_gpus = jax.NamedSharding(mesh, sharding.spec)
    return jax.ShapeDtypeStruct(
      array.shape,
      array.dtype,
      sharding=on_gpus,
      weak_type=jax.typeof(array).weak_type,
    )

  moved: dict[int, Tree] = {}  # A variable with two names must stay one.

  def move_once(node: Tree) -> Tree:
    return moved.setdefault(id(node), jax.tree.map(move_array, node))

  return jax.tree.map(move_once, tree, is_leaf=_is_variable)


def _lower_equinox(
  lower_step: Callable[..., jax.stages.Lowered], inputs: Tree
) -> jax.stages.Lowered:
  """Equinox takes a shape for a constant, so this hands it tracers instead."""
  leaves, structure = jax.tree.flatten(inputs)
  shapes = {
    position: leaf
    for position, leaf in enumerate(leaves)
    if isinstance(leaf, jax.ShapeDtypeStruct)
  }
  for shape in shapes.values():
    if shape.sharding and shape.sharding.num_devices > 1:
      raise ValueError(
        'eqx.filter_jit cannot take sharded shapes. Use jax.jit, '
        'or pass real arrays and no `gpu`.'
      )

  lowered = []  # `eval_shape` can return only arrays.

  def lower_with(tracers: dict[int, jax.Array]) -> None:
    args, kwargs = jax.tree.unflatten(
      structure, [tracers.get(i, leaf) for i, leaf in enumerate(leaves)]
    )
    lowered.append(lower_step(*args, **kwargs))

  jax.eval_shape(lower_with, shapes)
  return lowered[0]


def size(
  lowered: jax.stages.Lowered,
  args: Tree,
  gpu: str | None,
  dump_to: str | None = None,
) -> Call | None:
  """Compiles a step, and returns XLA's sizes for it, if XLA gives any."""
  compiled = _compile(lowered, gpu, dump_to)
  sizes = compiled.memory_analysis()
  if sizes is None:
    return None

  device = device_name((compiled.input_shardings, compiled.output_shardings))
  if gpu and gpu.upper() not in device.split():
    raise ValueError(
      f'The step names its own devices, so it compiled for {device}. Shard '
      'its arguments instead, and give its mesh through jax.set_mesh.'
    )

  # An argument that the step never reads is hidden from XLA, but takes memory.
  unread = jax.tree.leaves(
    jax.tree.map(
      lambda argument, sharding: argument if sharding is None else None,
      compiled.args_info,
      compiled.input_shardings,
    )
  )
  return Call(
    device,
    arguments=sizes.argument_size_in_bytes + nbytes_like(unread, args),
    results=sizes.output_size_in_bytes - sizes.alias_size_in_bytes,
    temporaries=sizes.temp_size_in_bytes,
  )


def _compile(
  lowered: jax.stages.Lowered, gpu: str | None, dump_to: str | None
) -> jax.stages.Compiled:
  """Compiles a step, and explains the refusals that we know."""
  # Machine code that is not optimised comes sooner, with the same buffers.
  flags: dict[str, Any] = {'xla_backend_optimization_level': 0}
  if gpu:
    flags['xla_gpu_autotune_level'] = 0
  if dump_to:
    flags['xla_dump_to'] = dump_to

  try:
    with (
      _no_compilation_cache() if gpu or dump_to else contextlib.nullcontext()
    ):
      return lowered.compile(flags)
  except jax.errors.JaxRuntimeError as error:
    if 'Unsupported algorithm' in str(error) and 'BF16' in str(error):
      # XLA goes on to list every Python frame, which would bury the cure.
      refusal = str(error).splitlines()[0]
      message = f'{refusal}\n\n{_NO_BFLOAT16}'
    elif is_out_of_memory(error):
      message = f'{error}\n\n{_NO_ROOM_TO_COMPILE}'
    else:
      raise
    raise jax.errors.JaxRuntimeError(message) from None


@contextlib.contextmanager
def _no_compilation_cache() -> Iterator[None]:
  """A cached program gives no dump, and an absent GPU cannot load one."""
  before = jax.config.values['jax_enable_compilation_cache']
  jax.config.update('jax_enable_compilation_cache', False)
  compilation_cache.reset_cache()  # JAX reads the setting only after this.
  try:
    yield
  finally:
    jax.config.update('jax_enable_compilation_cache', before)
    compilation_cache.reset_cache()


def device_name(shardings: Tree, gpu: str | None = None) -> str:
  """Returns what the figures are for, such as 'each of 4 T4 devices'."""
  known = [x for x in jax.tree.leaves(shardings) if hasattr(x, 'num_devices')]
  widest = max(known, key=lambda sharding: sharding.num_devices, default=None)
  count = widest.num_devices if widest else 1
  if gpu:
    kind = gpu.upper()
  else:
    device, *_ = widest.device_set if widest else jax.devices()
    kind = device.device_kind.replace('cpu', 'CPU')
  return f'one {kind}' if count == 1 else f'each of {count} {kind} devices'


def nbytes_like(shapes: list[jax.ShapeDtypeStruct], args: Tree) -> int:
  """Returns their bytes, if each is sharded like an argument of its type."""
  by_type = {
    (argument.shape, argument.dtype): argument
    for argument in jax.tree.leaves(args)
    if hasattr(argument, 'sharding')
  }
  return nbytes([by_type.get((x.shape, x.dtype), x) for x in shapes])


def nbytes(tree: Tree) -> int:
  """Returns the bytes that the arrays take on one device."""
  return sum(shard_of(leaf).size for leaf in _leaves(tree))


def shards(tree: Tree) -> list[Shard]:
  """Returns what one device holds of each array."""
  return [shard_of(leaf) for leaf in _leaves(tree) if hasattr(leaf, 'dtype')]


def shard_of(array: Tree) -> Shard:
  shape = tuple(length for length in shard_shape(array) if length != 1)
  array_dtype = dtype(array)
  return Shard(shape, array_dtype, math.prod(shape) * array_dtype.itemsize)


def shard_shape(array: Tree) -> tuple[int, ...]:
  sharding = getattr(array, 'sharding', None)
  return sharding.shard_shape(array.shape) if sharding else np.shape(array)


def dtype(array: Tree) -> DType:
  """Returns the type that it gets on a device, where float64 is float32."""
  return jax.dtypes.canonicalize_dtype(
    getattr(array, 'dtype', float), allow_extended_dtype=True
  )


def nodes(tree: Tree) -> list[tuple[jax.tree_util.KeyPath, Tree]]:
  """Returns paths and leaves; only once for a variable that has two names."""
  found = []
  variables_seen = set()
  for path, node in jax.tree.leaves_with_path(tree, _is_variable):
    if id(node) not in variables_seen:
      found.append((path, node))
    if _is_variable(node):
      variables_seen.add(id(node))
  return found


def _leaves(tree: Tree) -> list[Tree]:
  return jax.tree.leaves([node for _, node in nodes(tree)])


def _is_variable(node: Tree) -> bool:
  return isinstance(node, nnx.Variable)


def is_out_of_memory(error: Exception) -> bool:
  """Whether memory may have run out. Callers must show the error's own text."""
  # A GPU's compiler gives the last two for lack of memory, or for a bad driver.
  signs = (
    'RESOURCE_EXHAUSTED',
    'Out of memory',
    'No valid config found',
    'Autotuning failed',
  )
  has_a_sign = any(sign in str(error) for sign in signs)
  return has_a_sign or isinstance(error, MemoryError)
