"""Wherever `nnx.value_and_grad` is right, `value_and_grad` gives the same."""

import contextlib
import gc
import types
import weakref

from flax import nnx
from gradient_test import accumulate
from gradient_test import both_ways
from gradient_test import squares
from gradient_test import X
import jax
import jax.numpy as jnp
import ml_collections
import numpy as np
import optax
import pytest
from pytest import approx

from gradaccum import value_and_grad
import helpers
from helpers import gap
from helpers import plain_loss

ONES = np.ones(2, 'f')
needs_refs = pytest.mark.skipif(
  jax.__version_info__ < (0, 8), reason='This JAX cannot add in place.'
)


@contextlib.contextmanager
def compilations():
  events = []

  def listen(event, duration, **_):
    if listening and event.endswith('backend_compile_duration'):
      events.append(event)

  listening = True
  jax.monitoring.register_event_duration_secs_listener(listen)
  yield events
  listening = False  # Not every JAX can unregister a listener.


# What changes between calls.


@both_ways
@pytest.mark.parametrize(
  'kind',
  [ml_collections.ConfigDict, lambda keys: types.SimpleNamespace(**keys)],
)
def test_an_object_among_the_arguments_is_read_on_each_call(scanned, kind):
  def loss_fn(w, g, config):
    return plain_loss(w, g * config.scale)

  config = kind({'scale': 1.0})
  for config.scale in 1.0, 3.0:
    grad = accumulate(scanned, loss_fn, 2, 0.0, ONES, config)[1]
    assert grad == config.scale


def in_backward_rule(w, read):
  rescale = jax.custom_vjp(lambda w: w)
  rescale.defvjp(lambda w: (w, None), lambda _, grad: (grad * read(),))
  return rescale(w)


def in_callback(w, read):
  value = np.float32(read())
  return w * jax.pure_callback(lambda: value, value)


@both_ways
@pytest.mark.parametrize(
  'use',
  [
    lambda w, read: w * read(),
    lambda w, read: w * jnp.asarray(np.full(99, read(), 'f'))[7],
    lambda w, read: jax.jit(lambda w: w * np.full(99, read(), 'f'))(w)[7],
    lambda w, read: jax.jit(lambda w: w * np.full(999, read(), 'f'))(w)[7],
    in_backward_rule,
    in_callback,
  ],
)
def test_a_closed_over_value_is_read_on_each_call(scanned, use):
  def loss_fn(w, g):
    return plain_loss(use(w, lambda: scale), g)

  for scale in 1.0, 3.0, 3.000001:
    grad = accumulate(scanned, loss_fn, 2, 0.0, ONES)[1]
    assert grad == np.float32(scale)


@both_ways
@pytest.mark.parametrize('outer', [jax.jit, lambda f: f])
def test_a_closed_over_module_or_buffer_is_read_on_each_call(scanned, outer):
  teacher, buffer = helpers.Weight([1, 1]), np.ones(2, 'f')

  def loss_fn(w, g):
    return plain_loss(w, g * (teacher.w[...] @ buffer))

  def gradient():
    return outer(lambda w: accumulate(scanned, loss_fn, 2, w, ONES)[1])(0.0)

  assert gradient() == 2
  teacher.w[...] *= 3
  assert gradient() == 6
  buffer *= 5
  assert gradient() == 30


@both_ways
def test_only_a_new_program_is_compiled(scanned):
  model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))

  def compiled(table, power):
    def loss_fn(model, x):
      policy = jax.checkpoint_policies.save_only_these_names('none')
      y = jax.checkpoint(nnx.relu, policy=policy)(model(x) @ table)
      return (y**power).sum(), len(x), ()

    batches = X if scanned else [X[:1], X[1:3], X[3:5]]
    with compilations() as events:
      value_and_grad(loss_fn, 2 if scanned else None)(model, batches)
    return len(events)

  first, second = jnp.ones(2), jnp.zeros(2)
  compiled(first, 2)
  assert compiled(second, 2) == 0
  assert compiled(second, 3) == (1 if scanned else 2)


def with_own_rule(function):
  """The rule of a value with no gradient stays in the program, unapplied."""
  same = jax.custom_jvp(lambda x: x)
  same.defjvp(lambda x, dx: (x[0], function(dx[0])))
  return lambda w: function(w) + same(jnp.zeros(()))


@pytest.mark.parametrize(
  'scanned, create, wrap',
  [
    (True, jnp.full, jax.jit),
    (False, np.full, jax.jit),
    (True, jnp.full, with_own_rule),
  ],
)
def test_an_array_that_the_loss_closes_over_is_let_go(scanned, create, wrap):
  def run(value):
    table = create(2**16, value, 'float32')
    inner = wrap(lambda w: (w * table).mean())
    _, grad = accumulate(
      scanned, lambda w, g: plain_loss(inner(w), g), 2, 0.0, ONES
    )
    assert grad == value
    return weakref.ref(table)

  tables = [run(value) for value in (1, 2, 3)]
  jax.clear_caches()
  gc.collect()
  assert [table() is None for table in tables] == [True] * 3
  assert not [x for x in jax.live_arrays() if x.shape == (2**16,)]


@pytest.mark.parametrize(
  'send, outer',
  [
    (lambda x: x, lambda f: f),
    (lambda x: x, jax.jit),
    (jax.device_put, lambda f: f),
    (jax.device_put, jax.jit),
    (jnp.asarray, jax.jit),
  ],
)
def test_a_loader_may_refill_one_buffer(send, outer):
  size = 2**16
  memory = np.zeros(size + 16, 'f')
  start = -memory.ctypes.data % 64 // 4  # JAX shares memory that is aligned.
  buffer = memory[start : start + size]

  def loader():
    for value in range(8):
      buffer[:] = value
      yield send(buffer)
    buffer[:] = 99

  def slow_loss(w, g):
    late = jax.lax.fori_loop(0, 50, lambda _, x: jnp.sin(x), g).argmax()
    return w * g[late], 1, ()

  gradient = outer(lambda w: value_and_grad(slow_loss)(w, loader())[1])
  assert [gradient(0.0) for _ in range(3)] == [3.5] * 3


# What the forward pass writes.


class Halving(nnx.Module):
  def __init__(self):
    self.w = nnx.Param(jnp.ones((1, 3)))

  def __call__(self, x):
    self.w[...] /= 2
    return x * self.w[...]


class OwnKey(nnx.Module):
  def __init__(self, key):
    self.w = nnx.Param(jnp.ones(()))
    self.key = key

  def __call__(self, x):
    self.key, key = jax.random.split(self.key)
    return self.w[...] * x * jax.random.normal(key, x.shape)


class Stack(nnx.Module):
  def __init__(self, create, depth):
    layers = [create() for _ in range(depth)]
    self.layers = jax.tree.map(lambda *xs: jnp.stack(xs), *layers)

  def __call__(self, x):
    @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    @nnx.remat
    def apply(layer, x):
      return jnp.tanh(layer(x))

    return apply(self.layers, x)


def linear(width=3):
  return nnx.Linear(width, width, rngs=nnx.Rngs(0))


def in_turn(loss_fn, model, batches):
  """Calls Flax's own gradient on each micro-batch, from the same weights."""
  step = nnx.jit(nnx.grad(lambda model, x: loss_fn(model, x)[0]))
  weights, grads = jax.tree.map(jnp.copy, nnx.state(model, nnx.Param)), []
  for x in batches:
    nnx.update(model, weights)
    grads.append(step(model, x))
  return jax.tree.map(lambda *xs: sum(xs) / sum(map(len, batches)), *grads)


def numbers(model):
  return [
    jax.random.key_data(x)
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    else x
    for x in jax.tree.leaves(nnx.state(model))
  ]


WRITERS = {
  'by hand': Halving,
  'in a scan': lambda: Stack(Halving, 2),
  'WeightNorm': lambda: nnx.WeightNorm(linear(), rngs=nnx.Rngs(0)),
  'SpectralNorm': lambda: nnx.SpectralNorm(linear(), rngs=nnx.Rngs(0)),
  'Dropout': lambda: nnx.Sequential(
    linear(), nnx.Dropout(0.5, rngs=nnx.Rngs(0))
  ),
  'key': lambda: OwnKey(jax.random.key(0)),
  'old key': lambda: OwnKey(jax.random.PRNGKey(0)),
}


@both_ways
@pytest.mark.parametrize('name', WRITERS)
def test_state_advances_k_times_and_a_written_weight_once(scanned, name):
  if name.endswith('Norm') and not hasattr(nnx, name):
    pytest.skip(f'This Flax has no {name}.')
  ours, theirs = WRITERS[name](), WRITERS[name]()
  before = numbers(ours)

  _, grads = accumulate(scanned, squares, 4, ours, X)
  assert gap(grads, in_turn(squares, theirs, np.split(X, 4))) < 2e-6
  assert gap(numbers(ours), numbers(theirs)) < 1e-6
  assert gap(numbers(ours), before) > 0.01


@both_ways
@pytest.mark.parametrize('name', ['by hand', 'in a scan', 'WeightNorm'])
def test_a_written_weight_gives_the_whole_batchs_result(scanned, name):
  if name.endswith('Norm') and not hasattr(nnx, name):
    pytest.skip(f'This Flax has no {name}.')
  ours, whole = WRITERS[name](), WRITERS[name]()
  _, grads = accumulate(scanned, squares, 4, ours, X)
  assert gap(grads, in_turn(squares, whole, [X])) < 2e-6
  assert gap(numbers(ours), numbers(whole)) < 1e-6


@pytest.mark.skipif(not hasattr(nnx, 'set_graph_updates'), reason='Old Flax.')
@pytest.mark.parametrize('name', ['in a scan', 'SpectralNorm', 'Dropout'])
def test_writes_are_kept_in_tree_mode(name):
  ours, theirs = WRITERS[name](), WRITERS[name]()
  with nnx.set_graph_updates(False):
    _, grads = nnx.jit(value_and_grad(squares, 4))(ours, X)
  with nnx.set_graph_updates(True):
    assert gap(grads, in_turn(squares, theirs, np.split(X, 4))) < 2e-6
  assert gap(numbers(ours), numbers(theirs)) < 1e-6


@both_ways
def test_a_frozen_weight_is_written_once_too(scanned):
  def loss_fn(model, count):
    loss = model['trained'].w[...] * model['frozen'](1).sum()
    return loss * count.sum(), count.sum(), ()

  model = {'trained': helpers.Weight(), 'frozen': Halving()}
  _, grads = accumulate(
    scanned,
    loss_fn,
    3,
    model,
    np.int32([1, 1, 0]),
    wrt=nnx.PathContains('trained'),
  )
  assert grads['trained']['w'][...] == 3 * 0.5
  assert model['frozen'].w[0, 0] == 0.5


@both_ways
def test_state_may_widen(scanned):
  def loss_fn(model, x):
    model.seen = nnx.Variable(model.seen[...] + x.mean(0))
    return model.w[...] * model.seen[...].sum(), 1, ()

  model = helpers.Weight()
  model.seen = nnx.Variable(jnp.zeros((), int))
  _, grads = accumulate(scanned, loss_fn, 2, model, np.full((2, 3), 0.25, 'f'))
  assert grads['w'][...] == 3 * (0.25 + 0.5) / 2
  assert model.seen[...].tolist() == [0.5] * 3


@both_ways
def test_a_record_may_take_another_shape(scanned):
  def loss_fn(model, x):
    model.last = nnx.Variable(x)
    return plain_loss(model.w[...], x)

  model = helpers.Weight()
  model.last = nnx.Variable(jnp.zeros(5))
  accumulate(scanned, loss_fn, 2, model, X)
  assert gap(model.last[...], X[4:]) == 0


@both_ways
def test_a_write_to_a_plain_dict_stays_in_the_loss(scanned):
  def loss_fn(weights, g, extra):
    weights['w'] *= 2
    extra['scale'] *= 3
    return plain_loss(weights['w'] * extra['scale'], g)

  weights, extra = {'w': jnp.ones(())}, {'scale': jnp.ones(())}
  (loss, _), grads = accumulate(scanned, loss_fn, 2, weights, ONES, extra)
  assert (loss, grads['w'], weights['w'], extra['scale']) == (6, 6, 1, 1)


def test_a_variable_that_gains_arrays_is_refused():
  def loss_fn(model, g):
    model.seen = nnx.Variable((g, g))
    return plain_loss(model.w[...], g)

  model = helpers.Weight()
  model.seen = nnx.Variable(jnp.zeros(()))
  with pytest.raises(ValueError, match='model.seen.*aux'):
    value_and_grad(loss_fn, 2)(model, ONES)


@pytest.mark.parametrize(
  'call',
  [
    lambda model, x: model(x),
    lambda model, x: nnx.jit(Stack.__call__)(model, x),
    lambda model, x: nnx.cond(x.sum() > 0, *[Stack.__call__] * 2, model, x),
  ],
)
def test_weights_that_only_pass_through_transforms_are_not_carried(call):
  model = Stack(linear, 2)
  before = model.layers.kernel[...]
  value_and_grad(lambda m, x: squares(lambda x: call(m, x), x), 2)(model, X)
  assert model.layers.kernel[...] is before


# The count.


@both_ways
def test_a_count_that_depends_on_the_weights_is_differentiated(scanned):
  def loss_fn(w, x):
    return ((w * x) ** 2).sum(), (w * x).sum(), ()

  assert accumulate(scanned, loss_fn, 2, 2.0, ONES)[1] == 1


def test_a_fused_loss_may_return_its_count_as_a_float():
  """To JAX this count depends on the weights, yet it must not be refused."""
  fused = jax.custom_vjp(lambda y: (y.sum(), jnp.float32(y.size)))
  fused.defvjp(lambda y: (fused(y), y), lambda y, g: (jnp.full_like(y, g[0]),))
  accumulated = value_and_grad(lambda w, g: (*fused(w * g), ()), 2)
  assert accumulated(1.0, np.float32([1, 3]))[1] == 2


def test_only_a_count_with_a_gradient_costs_a_second_accumulator():
  def peak(count):
    def loss_fn(w, x):
      return jnp.sin(w * x).sum(), count(jnp.cos(w * x)).sum(), ()

    return helpers.xla_peak(value_and_grad(loss_fn, 2), jnp.ones(2**16), ONES)

  integers = peak(lambda y: y > 0)
  assert peak(lambda y: jnp.where(y > 0, 1.0, 0.0)) < 1.05 * integers
  assert peak(jax.lax.stop_gradient) < 1.05 * integers < peak(jnp.abs)


@pytest.mark.parametrize('dtype', [jnp.float16, jnp.bfloat16])
def test_a_narrow_count_warns_and_the_remedy_is_exact(dtype):
  def loss_fn(w, mask, sum_type):
    return (w * mask.astype('f')).sum(), mask.sum(dtype=sum_type), ()

  accumulated, mask = value_and_grad(loss_fn, 1), jnp.ones(70_000, dtype)
  with pytest.warns(RuntimeWarning, match='integers or float32'):
    accumulated(jnp.zeros(()), mask, None)
  assert accumulated(jnp.zeros(()), mask, 'float32')[1] == approx(1, abs=1e-7)


# Outer transforms, and adding in place.

any_adding = pytest.mark.parametrize(
  'in_place', [False, pytest.param(True, marks=needs_refs)]
)


def wavy_loss(w, x):
  return jnp.sin(nnx.relu(x @ w)).sum(), len(x), ()


@both_ways
@any_adding
@pytest.mark.parametrize(
  'outer',
  [
    jax.jacrev,
    lambda f: lambda w: jax.jvp(f, (w,), (w,)),
    lambda f: lambda w: jax.vmap(f)(jnp.stack([w, 2 * w])),
  ],
)
def test_outer_transforms(scanned, in_place, outer):
  def ours(w):
    return accumulate(scanned, wavy_loss, 2, w, X, in_place=in_place)[1]

  whole = jax.jit(outer(jax.grad(lambda w: wavy_loss(w, X)[0] / 8)))
  assert gap(outer(ours)(jnp.ones(3)), whole(jnp.ones(3))) < 1e-6


def test_an_outer_gradient_sees_a_rule_that_changed():
  def loss(x):
    def loss_fn(w, x):
      return plain_loss(w, in_backward_rule(x, lambda scale=scale: scale))

    return value_and_grad(loss_fn, 2)(1.0, x)[0][0]

  for scale in 1.0, 3.0:
    assert jax.grad(loss)(ONES).sum() == scale


def test_a_derivative_rule_may_close_over_the_batch():
  def loss_fn(w, g):
    return in_backward_rule(w, g.sum), len(g), ()

  assert value_and_grad(loss_fn, 2)(0.0, np.float32([1, 3]))[1] == 2


@needs_refs
@both_ways
def test_adding_in_place_skips_padding(scanned):
  _, grads = accumulate(
    scanned,
    helpers.linear_loss,
    3,
    helpers.Weight(1.0),
    helpers.gradients([1, np.nan, 5], [1, 0, 3]),
    in_place=True,
  )
  assert grads['w'][...] == 4


@both_ways
@any_adding
@pytest.mark.parametrize('w', [0.0, 1.0])
def test_a_loss_is_kept_where_the_count_is_zero(scanned, in_place, w):
  def loss_fn(w, batch):  # A detector sums all boxes, and counts positives.
    return (w * batch['g']).sum(), batch['count'].sum(), ()

  batch = helpers.gradients([1, 2, 3, 4], [1, 0, 0, 0])
  (loss, _), grad = accumulate(scanned, loss_fn, 4, w, batch, in_place=in_place)
  assert (loss, grad) == (10 * w, 10)


@any_adding
def test_a_loss_of_zero_may_have_a_gradient_in_some_arrays_only(in_place):
  def loss_fn(w, batch):
    g, count = batch['g'].sum(), batch['count'].sum()
    return w['wide'].sum() * g + w['narrow'] * count, count, ()

  _, grads = value_and_grad(loss_fn, 4, in_place=in_place)(
    {'wide': jnp.zeros(2), 'narrow': 0.0},
    helpers.gradients([1, 2, 3, 4], [1, 0, 0, 0]),
  )
  assert grads['wide'].tolist() == [10, 10]


@both_ways
@any_adding
@pytest.mark.parametrize(
  'padded_loss',
  [
    lambda y, mask: jnp.where(mask, y, 0).sum(),  # 0, with a NaN gradient.
    lambda y, mask: (y * mask).sum(),
  ],
)
def test_the_nans_of_padding_stay_out(scanned, in_place, padded_loss):
  def loss_fn(w, x):
    return padded_loss(w * x * x / x, x != 0), (x != 0).sum(), ()

  (loss, _), grad = accumulate(
    scanned, loss_fn, 3, 1.0, np.float32([1, 0, 3]), in_place=in_place
  )
  assert (loss, grad) == (2, 2)


@needs_refs
def test_adding_in_place_saves_a_copy_of_stacked_weights():
  graphdef, weights = nnx.split(Stack(lambda: linear(128), 20))
  tx, x = optax.adamw(0.1), np.ones((16, 128), 'f')

  def loss_fn(weights, x):
    return squares(nnx.merge(graphdef, weights, copy=True), x)

  def peak(gradient, x):
    def update(state, x):
      weights, moments = state
      change, moments = tx.update(gradient(weights, x)[1], moments, weights)
      return optax.apply_updates(weights, change), moments

    return helpers.xla_peak(update, (weights, tx.init(weights)), x)

  alone = peak(jax.value_and_grad(lambda w, x: loss_fn(w, x)[0]), x[:4])
  assert peak(value_and_grad(loss_fn, 4, in_place=True), x) < 1.05 * alone
  assert 1.2 * alone < peak(value_and_grad(loss_fn, 4), x) < 1.26 * alone


def test_adding_in_place_is_refused_where_jax_cannot():
  with pytest.raises((TypeError, ValueError), match='leave `in_place` out'):
    value_and_grad(plain_loss, 2, in_place=True)(jnp.bfloat16(0), ONES)


def test_a_model_of_mere_shapes_can_be_lowered():
  model = nnx.eval_shape(
    lambda: nnx.Sequential(
      linear(),
      nnx.BatchNorm(3, rngs=nnx.Rngs(0)),
      nnx.Dropout(0.5, rngs=nnx.Rngs(0)),
    )
  )
  step = nnx.jit(value_and_grad(squares, 2))
  lowered = step.lower(model, jax.ShapeDtypeStruct((8, 3), 'f'))
  assert 'while' in lowered.as_text()


@pytest.mark.parametrize('seed', range(8))
def test_any_split_gives_the_gradient_of_the_whole_batchs_mean(seed):
  rng = np.random.default_rng(seed)
  k, rows = map(int, rng.integers(1, 5, size=2))
  scanned, learned, in_place = (bool(seed & bit) for bit in (1, 2, 4))
  w, scale = jnp.asarray(rng.normal(size=(2, 3, 3)), 'f'), rng.random() + 0.5
  batch = (
    rng.normal(size=(k * rows, 3)).astype('f'),
    np.float32([1, *rng.choice([0, 0, 0.5, 7], k * rows - 1)]),
  )

  def loss_fn(w, batch):
    x, count = batch
    y, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)
    count = count * (nnx.sigmoid(y[:, 0]) if learned else 1)
    return (count * scale * y[:, 1] ** 2).sum(), count.sum(), ()

  (loss, _), grads = accumulate(
    scanned,
    loss_fn,
    k,
    w,
    batch,
    in_place=in_place and jax.__version_info__ >= (0, 8),
  )
  whole = jax.value_and_grad(lambda w: jnp.divide(*loss_fn(w, batch)[:2]))
  assert gap((loss, grads), jax.jit(whole)(w)) < 2e-6
