"""`gradaccum.MultiSteps`, with Optax's own as the control."""

import copy
import dataclasses
import functools
import json
import os
import pathlib
import pickle
import shutil
import sys
import unittest

from flax import linen
from flax import nnx
from flax.training import train_state
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from gradaccum import MultiSteps
from gradaccum.measure import memory
import helpers

SGD = optax.sgd(1.0)
NAN = np.nan
X = np.random.default_rng(0).normal(size=(7, 3)).astype('f')


def moves(tx, gradients, state=None, **each):
  """How far each call lowers a weight. `each` has a list for each keyword."""

  def call(state, inputs):
    change, state = tx.update(inputs[0], state, weight, **inputs[1])
    return state, -change

  weight = jnp.zeros(())
  inputs = np.float32(gradients), {x: np.array(each[x]) for x in each}
  return jax.lax.scan(call, state or tx.init(weight), inputs)[1].tolist()


def test_micro_batches_are_weighted_by_count():
  assert moves(MultiSteps(SGD, 2), [8, 0], count=[1, 3]) == [0, 2]
  assert moves(optax.MultiSteps(SGD, 2), [8, 0], count=[1, 3]) == [0, 4]
  summed = MultiSteps(SGD, 2, use_grad_mean=False)
  assert moves(summed, [8, 1], count=[2, 3]) == [0, 19]


def test_flush_applies_a_short_superbatch_and_starts_afresh():
  moved = moves(MultiSteps(SGD, 4), range(1, 15), flush=np.arange(14) == 9)
  assert moved == [0, 0, 0, 2.5, 0, 0, 0, 6.5, 0, 9.5, 0, 0, 0, 12.5]


def test_a_nan_spoils_only_its_own_update():
  guarded = optax.apply_if_finite(SGD, 10)
  gradients = [1, NAN, 3, 5, 2, 2, 2, 2]
  assert moves(MultiSteps(guarded, 4), gradients) == [0] * 7 + [2]
  assert moves(optax.MultiSteps(guarded, 4), gradients) == [0] * 8
  np.testing.assert_array_equal(
    moves(MultiSteps(SGD, 2), [NAN, 1, 2, 4]), [0, NAN, 0, 3]
  )


@pytest.mark.parametrize('skip', [None, optax.skip_not_finite])
def test_a_count_of_0_adds_nothing_but_is_one_of_the_k(skip):
  tx = MultiSteps(SGD, 2, should_skip_update_fn=skip)
  moved = moves(tx, [NAN, 3, 5, np.inf, NAN, 7], count=[0, 2, 1, 0, 0, 0])
  assert moved == [0, 3, 0, 5, 0, 0]


def test_a_skipped_flush_applies_what_was_accumulated_if_anything():
  momentum = optax.sgd(1.0, 0.5)  # It would move the weight on a zero gradient.
  tx = MultiSteps(momentum, 3, should_skip_update_fn=optax.skip_not_finite)
  moved = moves(
    tx,
    [2, NAN, 6, NAN, NAN],
    count=[1, 9, 3, 9, 9],
    flush=[False, False, False, True, True],
  )
  assert moved == [0, 0, 0, 5, 0]


def test_k_follows_a_schedule_of_updates():
  tx = MultiSteps(SGD, lambda step: jnp.where(step < 2, 1, 4.0000005))
  assert moves(tx, range(1, 7)) == [1, 2, 0, 0, 0, 4.5]


@pytest.mark.parametrize('k', [0, -1, 2.5, '4', None])
def test_a_bad_k_is_named(k):
  with pytest.raises(ValueError, match=f'at least 1, not {k!r}'):
    MultiSteps(SGD, k)


def test_a_schedule_below_1_is_refused_where_its_value_is_known():
  with pytest.raises(ValueError, match='schedule gave 0'):
    jax.jit(MultiSteps(SGD, lambda step: step).init)(0.0)

  tx = MultiSteps(SGD, lambda step: 1 - step)
  state = tx.init(0.0)._replace(gradient_step=jnp.int32(2))
  with pytest.raises(ValueError, match='schedule gave -1'):
    tx.update(jnp.ones(()), state)
  assert moves(tx, [1, 2, 3]) == [1, 2, 3]  # Traced, it acts as 1.


@pytest.mark.parametrize(
  'options, message',
  [
    ({'count': np.ones(4)}, r'count must be a scalar.*\(4,\)'),
    ({'count': -1}, 'count must be at least 0, not -1'),
    ({'flush': [True]}, 'flush must be a scalar'),
  ],
)
def test_bad_arguments_are_named(options, message):
  tx = MultiSteps(SGD, 2)
  with pytest.raises(ValueError, match=message):
    tx.update(jnp.ones(()), tx.init(0.0), **options)


def test_the_optimizer_runs_once_per_update():
  def counted(grads, state, params):
    jax.debug.callback(lambda: runs.append(1))
    return grads, state

  for wrapper, expected in (MultiSteps, 2), (optax.MultiSteps, 8):
    runs = []
    moves(wrapper(optax.GradientTransformation(SGD.init, counted), 4), [1] * 8)
    jax.effects_barrier()
    assert len(runs) == expected


# Lowers the weight by the `value` that it is given.
BY_VALUE = optax.GradientTransformationExtraArgs(
  SGD.init, lambda grads, state, params, value: (-value, state)
)


def test_the_optimizer_sees_the_mean_value_by_count():
  each = {'value': [3.5, 0.5, NAN, 2, 8, 0], 'count': [1, 1, 0, 5, 1, 3]}
  assert moves(MultiSteps(BY_VALUE, 2), [1] * 6, **each) == [0, 2] * 3
  summed = MultiSteps(BY_VALUE, 2, use_grad_mean=False)
  assert moves(summed, [1] * 6, **each) == [0, 4, 0, 10, 0, 8]
  skipping = MultiSteps(BY_VALUE, 2, True, optax.skip_not_finite)
  assert moves(skipping, [1, NAN, 1], value=[1, NAN, 3]) == [0, 0, 2]


def test_polyaks_step_is_that_of_the_whole_batch():
  polyak, values = optax.polyak_sgd(9.0), [3.9, 0.1]
  for wrapper, seen in (MultiSteps, 2), (optax.MultiSteps, 0.1):
    moved = moves(wrapper(polyak, 2), [1, 1], value=values)
    assert moved == pytest.approx([0, seen])


def test_extra_arguments_need_not_be_arrays():
  def scaled(grads, state, params, *, by, mode):
    assert mode == 'fast'
    return by(grads), state

  tx = MultiSteps(optax.GradientTransformationExtraArgs(SGD.init, scaled), 1)
  change, _ = tx.update(
    jnp.ones(()), tx.init(0.0), by=lambda x: 3 * x, mode='fast'
  )
  assert change == 3


@dataclasses.dataclass
class Config:
  tx: object


class Layer(linen.Module):
  tx: object


@pytest.mark.parametrize(
  'wrap',
  [
    lambda tx: optax.chain(optax.identity(), tx),
    lambda tx: optax.chain(tx.gradient_transformation()),
    lambda tx: optax.partition({'all': tx}, 'all'),
    lambda tx: jax.tree.map(lambda x: x, tx),
    copy.deepcopy,
    lambda tx: dataclasses.asdict(Config(tx))['tx'],
    lambda tx: Layer(tx).bind({}).tx,
  ],
)
def test_count_reaches_it_through_wrappers_and_copies(wrap):
  assert moves(wrap(MultiSteps(SGD, 2)), [8, 0], count=[1, 3]) == [0, 2]


def test_it_pickles_if_its_optimizer_does():
  plain = optax.GradientTransformationExtraArgs(tuple, print)
  assert pickle.loads(pickle.dumps(MultiSteps(plain, 2))).inner_opt == plain


def test_it_takes_optaxs_keywords_and_a_key_among_the_params():
  params = {'w': jnp.ones(()), 'key': jax.random.key(0)}
  tx = MultiSteps(opt=SGD, every_k_schedule=1)
  change, _ = tx.update(
    updates={'w': 2.0, 'key': 0.0}, state=tx.init(params), params=params
  )
  assert change['w'] == -2


def test_the_state_is_optaxs_and_the_only_count_in_it_is_adams():
  state = MultiSteps(optax.adam(1.0), 2).init(0.0)
  assert isinstance(state, optax.MultiStepsState)
  assert optax.tree.get(optax.tree.set(state, count=500), 'count') == 500


def test_one_can_differentiate_through_it():
  def move(rate):
    tx = MultiSteps(optax.sgd(rate), 2)
    _, state = tx.update(8 * rate, tx.init(0.0), count=1)
    return tx.update(0 * rate, state, count=3)[0]  # It is -2 * rate**2.

  assert jax.jit(jax.value_and_grad(move))(3.0) == (-18, -12)


# States that others stored.


def restore(path, like):
  return ocp.PyTreeCheckpointer().restore(
    path,
    item=like,
    partial_restore=True,
    restore_args=ocp.checkpoint_utils.construct_restore_args(like),
  )


def test_optaxs_state_goes_on_in_the_middle_of_an_update(tmp_path):
  theirs, ours = optax.MultiSteps(SGD, 4), MultiSteps(SGD, 4)
  state = theirs.init(0.0)._replace(  # After the gradients 10 and 10.
    mini_step=jnp.int32(2), acc_grads=jnp.float32(10)
  )
  assert moves(theirs, [2, 2], state) == moves(ours, [2, 2], state) == [0, 6]

  ocp.PyTreeCheckpointer().save(tmp_path / 'optax', state)
  restored = restore(tmp_path / 'optax', ours.init(0.0))
  _, passed = jax.jit(ours.update)(2.0, state, count=32)
  assert moves(ours, [2], passed, count=[32]) == [6]
  assert moves(ours, [2, 2], restored, count=[32, 32]) == [0, 6]
  assert moves(ours, [NAN, 1], restored, count=[0, 32]) == [0, 7]
  by_value = MultiSteps(BY_VALUE, 4)
  assert moves(by_value, [2, 2], restored, value=[1, 3]) == [0, 2]


def test_an_nnx_optimizer_takes_over_from_optaxs():
  model = helpers.Weight()
  old, new = (
    nnx.Optimizer(model, wrap(SGD, 4), wrt=nnx.Param)
    for wrap in (optax.MultiSteps, MultiSteps)
  )
  for _ in range(2):
    old.update(model, nnx.state(helpers.Weight(10.0)))
  nnx.update(new, nnx.state(old))
  for _ in range(2):
    new.update(model, nnx.state(helpers.Weight(2.0)), count=32)
  assert model.w[...] == -6


def test_the_state_of_e3f053e_converts(tmp_path):
  """That release saved these after the gradients 2, 2, 2, 2, 10 and 10.

  The last two counted 1 and 2, or in `empty` 0 and 0.
  """
  here = pathlib.Path(__file__).parent
  shutil.unpack_archive(here / 'multisteps_e3f053e.zip', tmp_path)
  tx = MultiSteps(optax.sgd(1.0, 0.5), 4)  # Its momentum adds 1 to the mean.

  for name, mean in ('plain', 4), ('empty', 2):
    state = restore(tmp_path / name, tx.init(0.0))
    count = restore(tmp_path / name, {'count': 0.0})['count']
    state = state._replace(
      acc_count=jnp.float32(count), empty_steps=state.mini_step * (count == 0)
    )
    moved = moves(tx, [2, 2], state, count=[4, 5])
    assert moved == pytest.approx([0, mean + 1])

  model = helpers.Weight()
  optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
  nnx.update(optimizer, restore(tmp_path / 'nnx', nnx.state(optimizer)))
  old = restore(tmp_path / 'nnx', {'opt_state': {'count': {'value': 0.0}}})
  optimizer.opt_state.acc_count[...] = old['opt_state']['count']['value']
  grads = optax.tree.full_like(nnx.state(model), 2)
  step = nnx.jit(
    lambda model, optimizer, n: optimizer.update(model, grads, count=n)
  )
  for count in 4, 5:
    step(model, optimizer, count)
  assert model.w[...] == pytest.approx(-5)


@pytest.mark.parametrize(
  'weights, chosen, accumulator',
  [
    ('bfloat16', None, 'float32'),
    ('complex64', None, 'complex64'),
    ('float64', None, 'float64'),
    ('float32', 'float16', 'float16'),
  ],
)
def test_types_are_kept_and_the_change_is_not_rounded(
  weights, chosen, accumulator
):
  inner = optax.sgd(1e-9)  # In float16, the change would be 0.
  tx = MultiSteps(inner, 512, accumulator_dtype=chosen)
  with helpers.x64():
    grads = jnp.full(512, 1 + 2j if 'complex' in weights else 1, weights)
    state, changes = jax.lax.scan(
      lambda state, g: tx.update(g, state)[::-1], tx.init(grads[0]), grads
    )
    expected, _ = inner.update(grads[0], inner.init(grads[0]))
    assert state.acc_grads.dtype == accumulator
    assert changes.dtype == weights
    assert changes[-1] == expected != 0


INNER = {
  'momentum': optax.sgd(optax.linear_schedule(0.3, 0.1, 5), 0.9),
  'clipped': optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.01)),
  'noisy': optax.inject_hyperparams(lambda rate: optax.noisy_sgd(rate, key=0))(
    0.1
  ),
}


@pytest.mark.parametrize('inner', INNER.values(), ids=INNER)
def test_any_counts_and_flushes_give_the_whole_batchs_weights(inner):
  def step(tx, state, x, mask, **options):
    traced.append(tx)
    weights, opt_state = state
    grads = jax.grad(lambda w: jnp.tanh(x @ w).mean(where=mask))(weights)
    if not options:  # The whole batch: its gradient is 0 if it is all padding.
      grads = jnp.where(mask.any(), grads, 0)
    change, opt_state = tx.update(grads, opt_state, weights, **options)
    return weights + change, opt_state

  ks, traced = np.array([3, 1, 4, 2]), []
  tx = MultiSteps(inner, lambda update: jnp.asarray(ks)[update % 4])
  micro_step = jax.jit(functools.partial(step, tx))
  whole_step = jax.jit(functools.partial(step, inner))
  for seed in range(20):
    rng = np.random.default_rng(seed)
    w = rng.normal(size=3).astype('f')
    ours, whole = (w, tx.init(w)), (w, inner.init(w))
    for k in np.tile(ks, 2):
      used = rng.integers(1, k + 1)
      x = rng.normal(size=(4, 5, 3)).astype('f')
      mask = rng.random((4, 5)) < rng.choice([0, 0.3, 1], (4, 1))
      mask[used:] = False
      for i in range(used):
        flush = i == used - 1 and (used < k or rng.random() < 0.5)
        ours = micro_step(ours, x[i], mask[i], count=mask[i].sum(), flush=flush)
        assert tx.has_updated(ours[1]) == (i == used - 1), seed
      whole = whole_step(whole, x, mask)
      assert helpers.gap(ours[0], whole[0]) < 1e-5, seed
  assert traced.count(tx) == 1  # Whatever k, the counts and the flushes are.


def through_nnx(tx, batches):
  @nnx.jit(donate_argnums=(0, 1))
  def step(model, optimizer, x):
    grads = nnx.grad(lambda model: jnp.tanh(model(x)).mean())(model)
    optimizer.update(model, grads, count=len(x))

  model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
  optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
  for i, x in enumerate(batches):
    step(model, optimizer, x)
    if isinstance(tx, MultiSteps):
      assert tx.has_updated(nnx.clone(optimizer).opt_state) == i % 2
  return nnx.state(model)


def through_linen(tx, batches):
  @jax.jit
  def step(state, x):
    grads = jax.grad(lambda params: jnp.tanh(state.apply_fn(params, x)).mean())(
      state.params
    )
    # `apply_gradients` has no way to pass `count` on.
    change, opt_state = state.tx.update(
      grads, state.opt_state, state.params, count=len(x)
    )
    return state.replace(
      params=optax.apply_updates(state.params, change), opt_state=opt_state
    )

  model = linen.Dense(2)
  state = train_state.TrainState.create(
    apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=tx
  )
  return functools.reduce(step, batches, state).params


def through_equinox(tx, batches):
  eqx = pytest.importorskip('equinox')

  @eqx.filter_jit
  def step(model, tx, opt_state, x):
    grads = eqx.filter_grad(lambda model: jax.vmap(model)(x).mean())(model)
    change, opt_state = tx.update(grads, opt_state, count=len(x))
    return eqx.apply_updates(model, change), opt_state

  model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
  opt_state = tx.init(eqx.filter(model, eqx.is_array))
  for x in batches:
    model, opt_state = step(model, tx, opt_state, x)
  return eqx.filter(model, eqx.is_array)


@pytest.mark.parametrize('train', [through_nnx, through_linen, through_equinox])
def test_each_library_gets_the_whole_batchs_weights(train):
  inner = optax.sgd(0.5, 0.9)
  accumulated = train(MultiSteps(inner, 2), [X[:2], X[2:]] * 2)
  assert helpers.gap(accumulated, train(inner, [X, X])) < 1e-6


def test_on_a_cpu_a_donated_step_costs_one_accumulator():
  def loss(weights, x):
    return functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x).mean()

  def peak(tx, **each):
    def step(state, x, each):
      weights, opt_state = state
      grads = jax.grad(loss)(weights, x)
      change, opt_state = tx.update(grads, opt_state, weights, **each)
      return optax.apply_updates(weights, change), opt_state

    state = weights, jax.eval_shape(tx.init, weights)
    return memory.peak_of(
      jax.jit(step, donate_argnums=0), state, np.ones((8, 512), 'f'), each
    )

  weights = [jax.ShapeDtypeStruct((512, 512), 'f')] * 3
  adamw = optax.adamw(1e-3)
  bound = 1.03 * (peak(adamw) + 3 * 4 * 512**2)
  assert peak(MultiSteps(adamw, 8), count=8, flush=False) <= bound
  assert peak(optax.MultiSteps(adamw, 8)) > bound

  # A skip function needs the whole gradient at once, so it costs more.
  skipping = adamw, 8, True, optax.skip_not_finite
  assert peak(MultiSteps(*skipping)) < peak(optax.MultiSteps(*skipping))


# Several devices. The quick tests have one, or stand in for more with `vmap`.


def last_move(tx, gradients, counts, **options):
  """One device's two calls. Its `gradients` are also its values."""
  state = tx.init(0.0)
  for i in range(2):
    change, state = tx.update(
      gradients[i], state, count=counts[i], value=gradients[i], **options
    )
  return -change


def mapped(how, function):
  """Gives each device one row of the arguments, and stacks the results."""
  if how == 'pmap':
    return jax.pmap(function, 'x')
  return jax.jit(
    jax.shard_map(
      lambda *rows: function(*(x[0] for x in rows))[None],
      in_specs=jax.P('x'),
      out_specs=jax.P('x'),
      mesh=jax.sharding.Mesh(jax.devices(), 'x'),
    )
  )


@pytest.mark.parametrize('inner', [SGD, BY_VALUE])
def test_devices_are_weighted_by_their_counts(inner):
  run = jax.jit(
    jax.vmap(
      functools.partial(last_move, MultiSteps(inner, 2), axis_name='x'),
      axis_name='x',
    )
  )
  for seed in range(20):
    rng = np.random.default_rng(seed)
    gradients, counts = rng.normal(size=(3, 2)), rng.integers(3, size=(3, 2))
    mean = (gradients * counts).sum() / max(counts.sum(), 1)
    moved = run(np.where(counts, gradients, NAN), counts)
    assert moved == pytest.approx([mean] * 3, abs=1e-6), seed


def test_one_devices_flush_ends_the_update_on_all():
  tx = MultiSteps(SGD, 4)
  change, _ = jax.vmap(
    lambda g, flush: tx.update(g, tx.init(0.0), flush=flush, axis_name='x'),
    axis_name='x',
  )(jnp.array([1.0, 3.0]), jnp.array([True, False]))
  assert change.tolist() == [-2, -2]


@pytest.mark.parametrize('how', ['pmap', 'shard_map'])
def test_a_count_that_may_differ_between_devices_is_refused(how):
  tx, ones = MultiSteps(SGD, 2), np.ones((jax.device_count(), 2), 'f')
  with pytest.raises(ValueError, match=r"axis_name='x'.*axis_name=\(\)"):
    jax.eval_shape(mapped(how, functools.partial(last_move, tx)), ones, ones)
  for allowed in (
    lambda g: last_move(tx, g, g, axis_name=()),
    lambda g: last_move(tx, g, [8, 8]),
  ):
    jax.eval_shape(mapped(how, allowed), ones)


def test_shard_map_knows_what_is_already_summed():
  def call(g, **options):
    total = jax.lax.psum(g, 'x')
    return last_move(MultiSteps(SGD, 2), total, total, **options)

  ones = np.ones((jax.device_count(), 2), 'f')
  jax.eval_shape(mapped('shard_map', call), ones)
  with pytest.raises(ValueError, match="already summed over 'x'"):
    mapped('shard_map', functools.partial(call, axis_name='x'))(ones)


def on_each_device(how):
  """Returns the moves with `axis_name`, and with a pmean in the optimizer."""
  gradients = np.float32([[8, 2], [1, 4]] * 2)  # Each device's own means.
  counts = np.float32([[1, 3], [3, 1]] * 2)
  pmean = optax.stateless(lambda g, _: jax.lax.pmean(g, 'x'))
  inside = MultiSteps(optax.chain(pmean, optax.sgd(1.0, 0.9)), 2)
  return [
    mapped(how, functools.partial(last_move, tx, axis_name=axis))(
      gradients, counts
    ).tolist()
    for tx, axis in ((MultiSteps(SGD, 2), 'x'), (inside, ()))
  ]


def on_four_devices(kind):
  """Returns the share of each matrix on one device, and the weights' error."""

  def train(tx, weights, batches):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x):
      weights, opt_state = state
      grads = jax.grad(lambda w: jnp.tanh(x @ w).mean())(weights)
      change, opt_state = tx.update(grads, opt_state, weights, count=len(x))
      return weights + change, opt_state

    state = weights, tx.init(weights)
    shares = on_one_device(state)
    for x in batches:
      state = step(state, x)
      shares += on_one_device(state)
    return state[0], shares

  def on_one_device(state):
    return [
      x.addressable_data(0).size / x.size
      for x in jax.tree.leaves(state)
      if x.ndim == 2
    ]

  adam, weights = optax.adam(0.1), np.eye(3, 8, dtype='f')
  whole, _ = train(adam, jnp.array(weights), [X])
  with jax.set_mesh(jax.make_mesh((4,), ('x',), axis_types=(kind,))):
    sharded = jax.device_put(weights, jax.P(None, 'x'))
    result, shares = train(MultiSteps(adam, 2), sharded, [X[:2], X[2:]])
  return shares, float(helpers.gap(result, whole))


@pytest.mark.slow
def test_four_devices_shard_the_state_or_agree_on_the_update():
  result = helpers.python(
    '-W',
    'error',
    __file__,
    JAX_NUM_CPU_DEVICES='4',
    PYTHONPATH=os.pathsep.join(sys.path),
  )
  auto, explicit, pmap, shard_map = json.loads(result.stdout)
  assert pmap == shard_map == [[2.625] * 4] * 2
  for shares, gap in auto, explicit:
    assert shares == [0.25] * 12
    assert gap < 1e-6


@pytest.mark.slow
def test_it_passes_optaxs_own_tests(monkeypatch):
  theirs = pytest.importorskip('optax.transforms._accumulation_test')
  made = []
  monkeypatch.setattr(
    theirs._accumulation,
    'MultiSteps',
    lambda *args, **kw: made.append(1) or MultiSteps(*args, **kw),
  )
  loader = unittest.TestLoader()
  loader.testNamePatterns = ['*multi_steps*']
  result = loader.loadTestsFromModule(theirs).run(unittest.TestResult())
  assert not result.errors + result.failures
  assert len(made) >= result.testsRun >= 7


if __name__ == '__main__':
  observations = [
    on_four_devices(jax.sharding.AxisType.Auto),
    on_four_devices(jax.sharding.AxisType.Explicit),
    on_each_device('pmap'),
    on_each_device('shard_map'),
  ]
  print(json.dumps(observations))
