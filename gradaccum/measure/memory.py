"""Bytes on one device: of arrays, and what XLA says that a step needs."""

from collections.abc import Iterator
import contextlib
import dataclasses
import math
from typing import Any
import warnings

from absl import logging
from flax import nnx
import jax
from jax.experimental.compilation_cache import compilation_cache
import numpy as np

from gradaccum.measure import gpus

MIB = 2**20
Tree = Any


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


def peak_of(program: Any, *args: Tree, gpu: str | None = None) -> int | None:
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
  step: Any, args: tuple, kwargs: dict, gpu: str | None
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
      if not (mesh := jax.sharding.get_abstract_mesh()).empty:
        stack.enter_context(jax.set_mesh(gpus.mesh_like(mesh, gpu)))
      stack.enter_context(warnings.catch_warnings())
      warnings.filterwarnings('ignore', 'On a CPU')

    traced = step.trace(*args, **kwargs) if hasattr(step, 'trace') else None
    if gpu is not None:  # Only now, since tracing may run small operations.
      stack.enter_context(jax.default_device(gpus.devices(gpu)[0]))
    lowered = traced.lower() if traced else _lower_at_once(step, (args, kwargs))
  return getattr(lowered, 'lowered', lowered)  # NNX and Equinox wrap JAX's.


def _shapes_on(gpu: str, tree: Tree) -> Tree:
  """Replaces arrays with shapes, which are sharded over as many GPUs."""

  def move(x: Any) -> Any:
    if not (old := getattr(x, 'sharding', None)):
      return x
    new = None
    if isinstance(old, jax.NamedSharding):
      new = jax.NamedSharding(gpus.mesh_like(old.mesh, gpu), old.spec)
    return jax.ShapeDtypeStruct(
      x.shape, x.dtype, sharding=new, weak_type=jax.typeof(x).weak_type
    )

  moved: dict[int, Any] = {}  # A variable with two names must stay one.
  return jax.tree.map(
    lambda x: moved.setdefault(id(x), jax.tree.map(move, x)),
    tree,
    is_leaf=_is_variable,
  )


def _lower_at_once(step: Any, inputs: tuple) -> jax.stages.Lowered:
  """Lowers a step that has no `trace`. Equinox needs tracers, not shapes."""
  leaves, structure = jax.tree.flatten(inputs)
  shapes = {
    i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)
  }
  if any(x.sharding and x.sharding.num_devices > 1 for x in shapes.values()):
    raise ValueError(
      'eqx.filter_jit cannot take sharded shapes. Use jax.jit, '
      'or pass real arrays and no `gpu`.'
    )
  found = []

  def trace(tracers: dict) -> None:
    args, kwargs = jax.tree.unflatten(
      structure, [tracers.get(i, x) for i, x in enumerate(leaves)]
    )
    found.append(step.lower(*args, **kwargs))

  jax.eval_shape(trace, shapes)
  return found[0]


def size(
  lowered: jax.stages.Lowered, args: Tree, gpu: str | None, **flags: Any
) -> Call | None:
  """Compiles a step, with any XLA flags, and returns XLA's sizes for it."""
  if gpu:
    flags['xla_gpu_autotune_level'] = 0
  try:
    with _no_compilation_cache() if flags else contextlib.nullcontext():
      # Machine code that is not optimised comes sooner, with the same buffers.
      flags['xla_backend_optimization_level'] = 0
      compiled = lowered.compile(flags)
  except jax.errors.JaxRuntimeError as error:
    if not is_out_of_memory(error):
      raise
    raise jax.errors.JaxRuntimeError(
      f"{error}\n\nA TPU's compiler refuses a step that doesn't fit, and a "
      "real GPU's needs memory to try kernels. To see what fills the step, "
      "size it elsewhere: with gpu='h100', or under JAX_PLATFORMS=cpu."
    ) from None
  sizes: Any = compiled.memory_analysis()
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
      lambda x, sharding: x if sharding is None else None,
      compiled.args_info,
      compiled.input_shardings,
    )
  )
  return Call(
    device,
    sizes.argument_size_in_bytes + nbytes_like(unread, args),
    sizes.output_size_in_bytes - sizes.alias_size_in_bytes,
    sizes.temp_size_in_bytes,
  )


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
  widest = max(known, key=lambda x: x.num_devices, default=None)
  kind = (
    gpu.upper()
    if gpu
    else next(iter(widest.device_set if widest else jax.devices())).device_kind
  )
  kind, count = kind.replace('cpu', 'CPU'), widest.num_devices if widest else 1
  return f'one {kind}' if count == 1 else f'each of {count} {kind} devices'


def nbytes_like(shapes: list, args: Tree) -> int:
  """Returns their bytes, if each is sharded like an argument of its type."""
  known = {
    (x.shape, x.dtype): x
    for x in jax.tree.leaves(args)
    if hasattr(x, 'sharding')
  }
  return nbytes([known.get((x.shape, x.dtype), x) for x in shapes])


def nbytes(tree: Tree) -> int:
  """Returns the bytes that the arrays take on one device."""
  return sum(
    math.prod(shard_shape(x)) * dtype(x).itemsize for x in arrays(tree)
  )


def dtype(x: Any) -> Any:
  """Returns the type that `x` gets on a device, where float64 is float32."""
  return jax.dtypes.canonicalize_dtype(
    getattr(x, 'dtype', float), allow_extended_dtype=True
  )


def arrays(tree: Tree) -> list:
  return jax.tree.leaves([x for _, x in nodes(tree)])


def nodes(tree: Tree) -> list[tuple]:
  """Returns paths and leaves; only once for a variable that has two names."""
  found: dict[Any, tuple] = {}
  for path, x in jax.tree.leaves_with_path(tree, _is_variable):
    found.setdefault(id(x) if _is_variable(x) else path, (path, x))
  return list(found.values())


def _is_variable(x: Any) -> bool:
  return isinstance(x, nnx.Variable)


def shard_shape(x: Any) -> tuple[int, ...]:
  sharding = getattr(x, 'sharding', None)
  return sharding.shard_shape(x.shape) if sharding else np.shape(x)


def is_out_of_memory(error: Exception) -> bool:
  """Whether memory may have run out. Callers must show the error's own text."""
  # A GPU's compiler gives the last two for lack of memory, or for a bad driver.
  signs = (
    'RESOURCE_EXHAUSTED',
    'Out of memory',
    'No valid config found',
    'Autotuning failed',
  )
  return any(sign in str(error) for sign in signs)
