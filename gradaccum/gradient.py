"""Gradient accumulation as one function. This file can be copied out alone.

A *superbatch* is cut into k *micro-batches*. A *micro-step* takes the gradient
of one, and adds it to a running sum, the *accumulator*. One rule makes the
result the whole batch's: sum the loss, sum the count, divide once.

Each call traces a micro-step anew, to see the current values that `loss_fn`
closes over, and which arrays it writes. Only a new program is compiled.
"""

from collections.abc import Callable, Iterator
import functools
import hashlib
from typing import Any, NamedTuple
import warnings

from flax import nnx
import jax
from jax import lax
from jax.extend import core
import jax.numpy as jnp
import numpy as np
import optax


def value_and_grad(
    loss_fn: Callable, k: int | None = None, *, wrt: Any = nnx.Param,
    axis_name: Any = None, in_place: bool = False,
    observe: Callable | None = None
) -> Callable:
  """Returns `f(model, superbatch, *args)`, which gives `(loss, aux), grads`.

  `loss` and `grads` are the whole batch's means. `aux` comes back stacked.
  Every micro-step gets all of `args`, with new draws from any key among them.

  Args:
    loss_fn: `loss_fn(model, batch, *args)` returns the *summed* loss, the count
      of what it sums (examples or tokens; padding counts 0), and any `aux`.
    k: how many micro-batches to cut the superbatch into. Without it, the
      superbatch is a list or iterator of micro-batches of any shapes.
    wrt: which variables of an NNX module to train. In a plain pytree, all the
      arrays are trained.
    axis_name: inside `shard_map` or `pmap`, the axis or axes that share out the
      batch. The devices' sums are added up once, after the loop.
    in_place: whether the backward pass adds straight into the accumulator. That
      saves a copy of the weights where layers are stacked under a scan.
    observe: `observe(grads, accumulator)` runs in each micro-step, on the
      gradient of its summed loss and the sum so far, which includes it. `aux`
      then comes back as `(aux, seen)`, where `seen` is what it returned.
  """
  in_place = in_place and not observe  # In place, no gradient exists to see.
  axes = frozenset(() if axis_name is None else jax.tree.leaves(axis_name))

  def accumulate(model: Any, superbatch: Any, *args: Any) -> Any:
    flat = Flat(model, args, wrt)

    # With replicated weights, JAX would all-reduce in every backward pass.
    weights = [_vary(w, axes) for w in flat.arrays[:flat.trained]]
    arrays = weights + flat.arrays[flat.trained:]

    step = functools.partial(_step, loss_fn, flat, axes, in_place, observe)
    params = {i: arrays[i] for i in flat.params}
    trace = functools.partial(_trace, step, flat, axes, params)
    if k is None:
      written, total, aux = _loop(trace, arrays, _zeros(weights), superbatch)
    else:
      written, total, aux = _scan(trace, arrays, _zeros(weights), superbatch, k)

    if axes:
      total = lax.psum(total, axis_name)
      written = {i: _average(x, flat.arrays[i]) for i, x in written.items()}
    flat.write_back(written)

    loss, (grads, *count_grads) = divide((total.loss, total.grads), total.count)
    if count_grads:  # The quotient rule.
      grads = optax.tree.add_scale(grads, -loss, *count_grads)
    return (loss, aux), flat.like_model(optax.tree.cast_like(grads, weights))

  return accumulate


def divide(sums: Any, count: jax.Array) -> Any:
  """Turns sums into means. `x / count` could cost a copy of the weights."""
  scale = jnp.where(count == 0, 0, 1 / jnp.asarray(count, float))
  return jax.tree.map(lambda x: x * scale.astype(x.dtype), sums)


def split(superbatch: Any, k: int) -> Any:
  """Reshapes each array from `[examples, ...]` to `[k, examples / k, ...]`."""
  shapes = {f'superbatch{jax.tree_util.keystr(path)}': np.shape(x)
            for path, x in jax.tree.leaves_with_path(superbatch)}
  sizes = {shape[0] if shape else 0 for shape in shapes.values()}
  if len(sizes) != 1 or not 0 < k <= min(sizes) or min(sizes) % k:
    raise ValueError(
        f'Cannot split {shapes} into k = {k}. Every array must have the '
        'examples on its first axis, padded to a multiple of k. If time comes '
        "first, swap the axes. Keep each example's own data, such as its first "
        'state, in the superbatch. Only what all examples share, such as a '
        'table or one random key, is an extra argument.')

  def reshape(x: Any) -> Any:
    shape, layout = (k, len(x) // k, *x.shape[1:]), jax.typeof(x).sharding
    if any(layout.spec):  # On an Explicit mesh, shard each micro-batch.
      layout = layout.update(spec=jax.P(None, *layout.spec))
      return jnp.reshape(x, shape, out_sharding=layout)
    return x.reshape(shape)

  return jax.tree.map(reshape, superbatch)


def stream(superbatch: Any) -> Iterator[Any]:
  """Yields the micro-batches of a list or iterator, which must have some."""
  batch = None
  for batch in superbatch if isinstance(superbatch, list | Iterator) else ():
    yield batch
  if batch is None:
    raise ValueError('Without k, the superbatch must be a list or iterator of '
                     'at least one micro-batch. To split one batch, give k.')


# The model, as a list of arrays.


class Flat:
  """The `arrays` of a model and its arguments. The first `trained` train."""

  def __init__(self, model: Any, args: tuple, wrt: Any) -> None:
    shapes = {}

    def stand_in(x: Any) -> Any:
      """NNX would take a bare shape for a constant, so show it an array."""
      if isinstance(x, jax.ShapeDtypeStruct):
        shapes[id(array := jnp.zeros(0))] = x
        return array
      return x

    model, args = jax.tree.map(stand_in, (model, args), is_leaf=_is_node)
    self.is_nnx = any(map(_is_node, jax.tree.leaves(model, _is_node)))
    if not self.is_nnx:  # Every array in a plain pytree is a weight.
      model = jax.tree.map(jnp.asarray, model)
      wrt = nnx.Everything() if wrt is nnx.Param else nnx.Nothing()

    chosen = nnx.filterlib.to_predicate(wrt)
    self.objects = model, args
    parts: Any = nnx.split(
        self.objects, lambda path, x: path[0] == 0 and chosen(path[1:], x),
        (nnx.Variable, jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct),
        ...)
    self.graphdef, self.weights, others, self.static = parts
    self.trained = len(jax.tree.leaves(self.weights))
    if not self.trained:
      raise ValueError('Nothing to train: `wrt` matches no NNX variable. Name '
                       'their type; for a plain pytree, leave wrt out.')

    self.nodes = dict(
        [*nnx.to_flat_state(self.weights), *nnx.to_flat_state(others)])
    leaves, self.structure = jax.tree.flatten(list(self.nodes.values()))
    self.arrays = [shapes.get(id(x), x) for x in leaves]
    self.paths = [
        path for path, x in self.nodes.items() for _ in jax.tree.leaves(x)]

    # The positions of all weights, and of the arguments outside NNX objects.
    self.params = [i for i, path in enumerate(self.paths) if i < self.trained
                   or isinstance(self.nodes[path], nnx.Param)]
    bare = set(map(id, jax.tree.leaves(args, _is_node)))
    self.bare = [
        i for i, x in enumerate(leaves) if id(x) in bare and self.paths[i][0]]

  def merge(self, arrays: list) -> tuple[Any, tuple]:
    """Returns a new model and new arguments that hold `arrays`."""
    return nnx.merge(self.graphdef, self._state(arrays), self.static)

  def call(self, loss_fn: Callable, arrays: list, batch: Any) -> Any:
    """Returns the result of `loss_fn`, and the arrays as it left them."""
    objects = self.merge(arrays)
    # As under `nnx.grad`, a write to a plain dict or list stays in `loss_fn`.
    model, args = jax.tree.map(lambda x: x, objects, is_leaf=_is_node)
    result = loss_fn(model, batch, *args)

    now, after = dict(nnx.to_flat_state(nnx.state(objects))), []
    for path, old in zip(
        self.nodes, jax.tree.unflatten(self.structure, arrays), strict=True):
      new = jax.tree.leaves(now.get(path, old))
      if len(new) != len(jax.tree.leaves(old)):
        raise ValueError(
            f'loss_fn changes how many arrays {dotted(path)} holds, and a loop '
            'cannot carry that. Return them in aux.')
      after += new
    return result, after

  def write_back(self, written: dict) -> None:
    state = self._state(
        _replace(self.arrays, written), {self.paths[i] for i in written})
    nnx.update(self.objects, state)

  def like_model(self, grads: list) -> Any:
    """Returns an `nnx.State` for a module, or the pytree that came in."""
    arrays = grads + self.arrays[self.trained:]
    if self.is_nnx:
      return self._state(arrays, dict(nnx.to_flat_state(self.weights)))[0]
    return self.merge(arrays)[0]

  def _state(self, arrays: list, only: Any = None) -> Any:
    values = jax.tree.unflatten(self.structure, arrays)
    nodes = zip(self.nodes, values, strict=True)
    return nnx.from_flat_state(
        {path: x for path, x in nodes if only is None or path in only})


def _is_node(x: Any) -> bool:
  return isinstance(x, nnx.Pytree | nnx.Variable)


def dotted(path: tuple) -> str:
  return '.'.join(map(str, ['args' if path[0] else 'model', *path[1:]]))


def _replace(arrays: list, written: dict) -> list:
  return [written.get(i, x) for i, x in enumerate(arrays)]


# One micro-step.


class _Total(NamedTuple):
  loss: Any
  count: Any
  grads: list  # The loss's and, if it depends on the weights, the count's.


def _zeros(weights: list, gradients: int = 1) -> _Total:
  axes = frozenset.intersection(*map(_varying, weights))
  loss, count = (_vary(jnp.zeros((), float), axes) for _ in range(2))
  grads = [optax.tree.zeros_like(widen(weights)) for _ in range(gradients)]
  return _Total(loss, count, grads)


def _step(loss_fn: Callable, flat: Flat, axes: frozenset, in_place: bool,
          observe: Callable | None, arrays: list, total: _Total,
          batch: Any) -> Any:
  """Returns the arrays as `loss_fn` left them, `is_real`, the total and aux."""
  weights, others = arrays[:flat.trained], arrays[flat.trained:]

  def forward(weights: list) -> Any:
    result, after = flat.call(loss_fn, weights + others, batch)
    _check_result(result)
    loss, count, aux = result
    sums = [loss, count] if _has_gradient(count) else [loss]
    return sums, (count, aux, after)

  backward: Any
  sums, backward, (count, aux, after) = jax.vjp(forward, weights, has_aux=True)
  loss = sums[0]
  _check_sums(loss, count, _varying(total.loss), axes)
  _check_weights(weights, flat.paths, backward, in_place)

  # Padding counts 0, and its loss is 0 or not finite. A loss of 0 can also have
  # a real gradient, so of such a micro-batch we drop only what is not finite.
  is_real = (count != 0) | (jnp.isfinite(loss) & (loss != 0))

  def add(seeds: list, grads: list) -> tuple[Any, list]:
    if in_place:
      return None, _add_in_place(backward, seeds, grads, is_real)
    new = [jnp.where(is_real | jnp.isfinite(x), x, jnp.zeros_like(x))
           for x in widen(*backward(seeds))]
    return new, optax.tree.add(grads, new)

  grads = total.grads + _zeros(weights, len(sums) - len(total.grads)).grads
  for i in range(len(sums)):
    seeds = [jnp.full_like(x, i == j) for j, x in enumerate(sums)]
    new, grads[i] = add(seeds, grads[i])
    if observe and i == 0:
      aux = aux, observe(flat.like_model(new), flat.like_model(grads[0]))

  loss, count = widen((jnp.where(is_real, loss, 0), count))
  total = _Total(total.loss + loss, total.count + count, grads)
  return after, is_real, total, aux


def _add_in_place(
    backward: Any, seeds: list, grads: list, is_real: Any) -> list:
  """Skips padding, since a NaN that has been added can't be taken out again."""
  def has_gradient() -> Any:  # Tests only small arrays, to save memory.
    [new], most = backward(seeds), max(2**14, min(x.size for x in grads))
    size = _average(sum(abs(x).sum() for x in new if x.size <= most), is_real)
    return is_real | (jnp.isfinite(size) & (size > 0))

  def add(grads: list) -> list:
    refs = [jax.new_ref(x) for x in grads]
    backward.with_refs(refs)(seeds)
    return [jax.freeze(ref) for ref in refs]

  adds = lax.cond(is_real, lambda: is_real, has_gradient)
  return lax.cond(adds, add, lambda grads: grads, grads)


def _has_gradient(x: Any) -> bool:
  """Whether `x` depends on the weights: only then does JAX call its JVP."""
  calls = []
  probe = jax.custom_jvp(lambda x: x)

  @probe.defjvp
  def rule(inputs: Any, changes: Any) -> Any:
    calls.append(True)
    return inputs[0], changes[0]

  if jnp.issubdtype(jnp.result_type(x), jnp.inexact):
    probe(x)
  return bool(calls)


def widen(tree: Any) -> Any:
  """Sums need float32 at least: in bfloat16, 256 + 1 is 256."""
  return jax.tree.map(
      lambda x: jnp.asarray(x, jnp.result_type(x, jnp.float32)), tree)


def _check_result(result: Any) -> None:
  is_triple = isinstance(result, tuple) and len(result) == 3
  if not is_triple or jnp.ndim(result[0]) or jnp.ndim(result[1]):
    raise TypeError('loss_fn must return the summed loss, the count (one '
                    'number) and aux: `return losses.sum(), len(losses), {}`')


def _check_sums(loss: Any, count: Any, own: frozenset, axes: frozenset) -> None:
  """`own` are the mesh axes along which the weights differ between devices."""
  if not jnp.issubdtype(dtype := jnp.result_type(loss), jnp.floating):
    raise TypeError(f'The loss must be a real float, not {dtype}.')

  dtype = jnp.result_type(count)
  if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
    warnings.warn(
        f'The count is {dtype}, which rounds or overflows as it grows. Count '
        'in integers or float32: `mask.sum(dtype=jnp.float32)`.',
        RuntimeWarning, stacklevel=2)

  if unnamed := (_varying(loss) | _varying(count)) - own:
    raise ValueError(f'The loss or count differs along {set(unnamed)}. Give '
                     'that as `axis_name`, so that they are summed over it.')
  if summed := (axes & own) - _varying(loss):
    raise ValueError(f'loss_fn already sums over {set(summed)}, and so does '
                     "`axis_name`. Return each device's own loss and count.")


def _check_weights(
    weights: list, paths: list, backward: Any, in_place: bool) -> None:
  if in_place and not hasattr(backward, 'with_refs'):
    raise ValueError(f'JAX {jax.__version__} cannot add in place. Upgrade it, '
                     'or leave `in_place` out.')

  for path, dtype in zip(paths, map(jnp.result_type, weights), strict=False):
    if not jnp.issubdtype(dtype, jnp.inexact):
      raise TypeError(f'Cannot train {dotted(path)}, which is {dtype}. Leave '
                      'it out of `wrt`, or pass it as an extra argument.')
    if '_overwrite_with_gradient' in path:
      raise ValueError(f'Cannot accumulate {dotted(path)}: its gradient is new '
                       'FP8 state, which must not be summed. Use bfloat16.')
    if in_place and dtype.itemsize < 4:
      raise TypeError(f'Cannot add in place: {dotted(path)} is {dtype}, and '
                      'sums need float32. Widen it, or leave `in_place` out.')


# The micro-step as a program.


class _Program(NamedTuple):
  """A traced `_step`. Its integers are positions in `Flat.arrays`."""

  jaxpr: Any
  outputs: Any  # The structure of what `_step` returns.
  keys: tuple[int, ...]  # The random keys among the extra arguments.
  written: tuple[int, ...]  # The arrays that it changes.
  guarded: tuple[int, ...]  # The written ones that padding must not change.
  replaced: tuple[int, ...]  # The written ones that get a new shape, unread.


def _trace(step: Callable, flat: Flat, axes: frozenset, params: dict,
           arrays: list, *inputs: Any) -> tuple[_Program, tuple]:
  """Returns the program, and the arrays that are fixed for the whole update."""
  closed, shapes = jax.make_jaxpr(  # A fresh lambda bypasses JAX's trace cache.
      lambda *inputs: step(*inputs), return_shape=True)(
          _replace(arrays, params), *inputs)
  jaxpr, outputs = closed.jaxpr, jax.tree.structure(shapes)
  after, is_real, _, _ = jax.tree.unflatten(outputs, closed.out_avals)

  raw_keys = _raw_keys(jaxpr, set())
  keys = [i for i in flat.bare if is_key(arrays[i])
          or (id(jaxpr.invars[i]) in raw_keys and arrays[i].ndim)]

  sources = _sources(jaxpr)
  read = {id(x) for eqn in jaxpr.eqns for x in eqn.invars}
  written, guarded, replaced = [], [], []
  for i, (old, new) in enumerate(zip(jaxpr.invars, after, strict=False)):
    if sources[i] == i:
      continue
    written.append(i)

    # Weights and keys must stay equal on all devices, even if one has padding.
    is_statistic = i not in params and jnp.issubdtype(new.dtype, jnp.inexact)
    if np.shape(arrays[i]) != new.shape and id(old) not in read:
      replaced.append(i)
    elif (is_statistic or not axes) and _axes_of(is_real) <= _axes_of(new):
      guarded.append(i)

  program = _Program(
      jaxpr, outputs, *map(tuple, (keys, written, guarded, replaced)))
  return program, (closed.consts, params)


def _add(program: _Program, fixed: tuple, arrays: list, total: _Total,
         batch: Any, index: Any) -> Any:
  """Runs micro-step `index`. Returns what it wrote, the new total and aux."""
  consts, params = fixed  # No micro-step sees the weights that another wrote.
  keys = {i: _fold_key(arrays[i], index) for i in program.keys}
  inputs = jax.tree.leaves((_replace(arrays, params | keys), total, batch))
  after, is_real, total, aux = program.outputs.unflatten(
      jax.core.eval_jaxpr(program.jaxpr, consts, *inputs))

  written = {i: after[i] for i in program.written}
  for i in program.guarded:
    written[i] = jnp.where(is_real, after[i], arrays[i])
  return written, total, aux


def _fold_key(key: Any, index: Any) -> Any:
  """Returns the key of micro-step `index`. The first gets `key` itself."""
  if key.ndim > (0 if is_key(key) else 1):
    return jax.vmap(_fold_key, (0, None))(key, index)
  # Negative, since `fold_in(key, 1)` equals `split(key)[1]`, which may be used.
  return jnp.where(index == 0, key, jax.random.fold_in(key, -jnp.int32(index)))


def is_key(x: Any) -> bool:
  return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


# Reading a jaxpr.


def _bodies(eqn: Any) -> list:
  """Returns the jaxprs inside an equation, such as a loop's body."""
  return [getattr(x, 'jaxpr', x) for x in jax.tree.leaves(eqn.params)
          if isinstance(x, core.Jaxpr | core.ClosedJaxpr)]


def _raw_keys(jaxpr: Any, keys: set[int]) -> set[int]:
  """Adds to `keys` the ids of the uint32 variables that flow into a key."""
  def matching(these: list, those: list, ids: set[int]) -> set[int]:
    pairs = zip(these[::-1], those[::-1], strict=False)  # Constants come first.
    return {id(this) for this, that in pairs if id(that) in ids}

  for eqn in reversed(jaxpr.eqns):
    for body in (bodies := _bodies(eqn)):
      inner = _raw_keys(body, matching(body.outvars, eqn.outvars, keys))
      keys |= matching(eqn.invars, body.invars, inner)
    if eqn.primitive.name == 'random_wrap' or (
        not bodies and keys.intersection(map(id, eqn.outvars))):
      data = eqn.invars if eqn.primitive.name == 'select_n' else eqn.invars[:1]
      keys |= {id(x) for x in data if x.aval.dtype == np.uint32}
  return keys


def _has_slow_conv(jaxpr: Any) -> bool:
  """Finds a kernel's gradient: a convolution whose batch axis is not first."""
  return any(
      eqn.params['dimension_numbers'].lhs_spec[0] != 0
      if eqn.primitive.name == 'conv_general_dilated'
      else any(map(_has_slow_conv, _bodies(eqn)))
      for eqn in jaxpr.eqns if not eqn.params.get('branches_platforms'))


def _sources(jaxpr: Any) -> list[int | None]:
  """For each output, returns the input that it merely passes on, if any.

  NNX's transforms return all the weights, whether they were written or not.
  """
  known: dict[int, Any] = {id(x): i for i, x in enumerate(jaxpr.invars)}
  for eqn in jaxpr.eqns:
    name = eqn.primitive.name
    if name not in ('jit', 'remat2', 'scan', 'cond'):
      continue

    bodies = _bodies(eqn)
    operands = eqn.invars[1:] if name == 'cond' else eqn.invars
    for out, inner, i, *others in zip(
        eqn.outvars, bodies[0].outvars, *map(_sources, bodies), strict=True):
      if i is None or any(other != i for other in others):
        continue
      is_carry = name == 'scan' and inner.aval.shape == out.aval.shape
      if not is_carry and operands[i].aval.shape == out.aval.shape:
        known[id(out)] = known.get(id(operands[i]))

  return [known.get(id(x)) for x in jaxpr.outvars]


def _fingerprint(jaxpr: Any, constants: list) -> tuple:
  """Returns all that decides what a program computes, in a hashable form.

  Its text would not do, as that leaves out inner constants and callbacks.
  It adds the former to `constants`, and covers the values of small ones only.
  """
  numbers: dict[int, int] = {}

  def describe(x: Any) -> Any:
    if isinstance(x, core.Var):
      return numbers.setdefault(id(x), len(numbers)), x.aval
    if isinstance(x, core.Literal):
      return describe(np.asarray(x.val)), x.aval
    if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
      constants.extend(own := getattr(x, 'consts', ()))
      values = [np.asarray(c) for c in own if _is_small(c)]
      return _fingerprint(getattr(x, 'jaxpr', x), constants), describe(values)
    if isinstance(x, np.ndarray):
      return x.dtype, x.shape, hashlib.sha256(x.tobytes()).digest()
    return tuple(map(describe, x)) if type(x) in (tuple, list) else x

  lines = [jaxpr.constvars, jaxpr.invars]
  for eqn in jaxpr.eqns:
    params = list(eqn.params.items())
    # Derivative rules are new in each trace, and have been applied by now.
    if eqn.primitive.name in ('custom_jvp_call', 'custom_vjp_call', 'remat2'):
      params = [(key, x) for key, x in params if key.endswith(('jaxpr', 'cse'))]
    lines.append([eqn.primitive, params, eqn.invars, eqn.outvars])
  return describe([*lines, jaxpr.outvars])


# The two loops.


def _jit(function: Callable, program: _Program, *static: Any) -> Callable:
  """Like `jax.jit`, but equal programs share their compiled code."""
  constants: list = []
  key = function, _fingerprint(program.jaxpr, constants), program[1:], static
  # Cached code would keep an inner `jit`'s large closed-over arrays alive.
  compiled = _cache(*key) if all(map(_is_small, constants)) else {}
  function = functools.partial(function, program, *static)
  traced = jax.jit(function)

  def run(*inputs: Any) -> Any:
    if _is_traced(inputs):  # An outer transform needs current derivative rules.
      return traced(*inputs)
    leaves, structure = jax.tree.flatten(inputs)
    types = structure, *(
        (jax.typeof(x), getattr(x, 'sharding', None)) for x in leaves)
    if types not in compiled:
      donating = jax.jit(function, donate_argnames='total')
      compiled[types] = donating.lower(*inputs).compile()
    return compiled[types](*inputs)

  return run


@functools.lru_cache(maxsize=1024)
def _cache(*key: Any) -> dict:
  return {}


def _is_small(x: Any) -> bool:
  is_opaque = isinstance(x, jax.Array) and (is_key(x) or _is_traced(x))
  return np.size(x) <= 256 and not is_opaque


def _is_traced(tree: Any) -> bool:
  return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def _loop(trace: Callable, arrays: list, total: _Total, superbatch: Any) -> Any:
  """Accumulates over a stream, in a Python loop."""
  steps: dict[Any, Any] = {}
  written: dict[int, Any] = {}
  batches, auxes = stream(superbatch), list[Any]()
  while (batch := _read(batches)) is not None:
    inputs = _replace(arrays, written), total, batch
    leaves, structure = jax.tree.flatten(inputs)
    types = structure, *map(jax.typeof, leaves)
    if types not in steps:
      program, fixed = trace(*inputs)
      steps[types] = functools.partial(_jit(_add, program), fixed)

    changes, total, aux = steps[types](*inputs, len(auxes))
    written |= changes
    auxes.append(aux)

  return written, total, jax.tree.map(lambda *xs: jnp.stack(xs), *auxes)


def _read(batches: Iterator) -> Any:
  """Runs the loader at once: `jit` would put off even its `device_put`."""
  with jax.ensure_compile_time_eval():
    return jax.tree.map(_snapshot, next(batches, None))


def _snapshot(x: Any) -> Any:
  """Copies `x`, since a loader may refill its buffer before JAX reads it."""
  is_array = isinstance(x, jax.Array) and not _is_traced(x)
  if is_array and jax.default_backend() == 'cpu':  # It may share that buffer.
    return jax.block_until_ready(jax.device_put(x, may_alias=False))
  return x.copy() if isinstance(x, np.ndarray) else x


def _scan(trace: Callable, arrays: list, total: _Total, superbatch: Any,
          k: int) -> Any:
  """Accumulates over k slices, in one compiled loop."""
  superbatch = jax.tree.map(
      lambda x: x.copy() if isinstance(x, np.ndarray) else x, superbatch)
  batch = jax.eval_shape(
      lambda x: jax.tree.map(lambda x: x[0], split(x, k)), superbatch)
  if k == 1:
    return _loop(trace, arrays, total, [superbatch])

  # A scan's carry can't change type, so widen it until it stops changing.
  while True:
    program, fixed = trace(arrays, total, batch)
    after, _, new_total, _ = program.outputs.unflatten(
        x.aval for x in program.jaxpr.outvars)
    start = {i: _promote(arrays[i], after[i])
             for i in program.written if i not in program.replaced}
    start |= {i: jnp.zeros_like(after[i]) for i in program.replaced}
    if len(new_total.grads) > len(total.grads):
      total = _zeros(total.grads[0], len(new_total.grads))
    elif all(x is arrays[i] for i, x in start.items()):
      return _jit(_add_all, program, k)(fixed, arrays, total, superbatch)
    arrays = _replace(arrays, start)


def _add_all(program: _Program, k: int, fixed: tuple, arrays: list,
             total: _Total, superbatch: Any) -> Any:
  if jax.default_backend() == 'cpu' and _has_slow_conv(program.jaxpr):
    warnings.warn(
        "On a CPU, a convolution's gradient can be many times slower inside a "
        'scan. Use `gradaccum.quick_conv` as its `conv_general_dilated`, or '
        'leave out k and pass a list of micro-batches.', RuntimeWarning,
        stacklevel=1)

  # The gradient is taken inside the loop, so activations last only one turn.
  def turn(carry: Any, inputs: Any) -> Any:
    (written, total), (batch, index) = carry, inputs
    pinned, unwritten = _keep_in_loop((fixed, arrays), index)
    written, total, aux = _add(
        program, pinned, _replace(unwritten, written), total, batch, index)
    return (written, total), aux

  batches = jax.tree.map(_spread, split(superbatch, k), superbatch)
  start = {i: arrays[i] for i in program.written}
  (written, total), aux = lax.scan(
      turn, (start, total), (batches, jnp.arange(k)))
  return written, total, aux


def _keep_in_loop(tree: Any, index: Any) -> Any:
  """Stops XLA from casting all weights before the loop, and keeping them."""
  return jax.tree.map(lambda x: lax.optimization_barrier((x, index))[0], tree)


def _promote(x: Any, new: Any) -> Any:
  """Returns `x` in a type that can also hold `new`; `x` itself if it can."""
  old = jax.typeof(x)
  if old.dtype != new.dtype and jnp.result_type(x, new.dtype) != old.dtype:
    x = jnp.asarray(x, jnp.result_type(x, new.dtype))
  if old.shape != new.shape:
    x = jnp.broadcast_to(x, new.shape)
  return _vary(x, _axes_of(new))


# Several devices.


def _spread(slices: Any, whole: Any) -> Any:
  """On an Auto mesh, shards each micro-batch as the superbatch was sharded."""
  mesh = jax.typeof(whole).sharding.mesh
  if not any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
    return slices

  # Left alone, XLA shards the axis of length k, and then gathers all of it.
  free = [jax.P.UNCONSTRAINED] * whole.ndim
  slices = lax.with_sharding_constraint(
      slices, jax.NamedSharding(mesh, jax.P(None, *free)))

  # A strided split groups the wrong examples, but has the right sharding. It is
  # never selected, yet XLA gives both operands of a select the same sharding.
  strided = whole.reshape(-1, len(slices), *whole.shape[1:]).swapaxes(0, 1)
  return jnp.where(lax.optimization_barrier(True), slices, strided)


def _axes_of(aval: Any) -> frozenset:
  """Returns the axes of a `shard_map` along which a type's values differ."""
  if hasattr(aval, 'manual_axis_type'):
    return aval.manual_axis_type.varying
  return aval.vma  # In older JAX.


def _varying(x: Any) -> frozenset:
  return _axes_of(jax.typeof(x))


def _vary(x: Any, axes: frozenset) -> Any:
  """Lets `x` differ between the devices along `axes`."""
  if not (missing := tuple(axes - _varying(x))):
    return x
  if hasattr(lax, 'pcast'):
    return lax.pcast(x, missing, to='varying')
  return lax.pvary(x, missing)  # type: ignore[attr-defined]  # In older JAX.


def _average(new: Any, old: Any) -> Any:
  """Averages `new` over the devices that share `old`, such as a statistic."""
  axes = tuple(_varying(new) - _varying(old))
  is_float = jnp.issubdtype(new.dtype, jnp.inexact)
  return lax.pmean(new, axes) if axes and is_float else new
