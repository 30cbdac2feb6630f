"""`value_and_grad`, on the models and optimizers that people already have."""

import collections
import warnings

from flax import linen
from flax import nnx
from flax.training import train_state
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

from gradaccum import gradient
from gradaccum import quick_conv
from gradaccum import value_and_grad
from gradaccum.core.flat import Flat
import helpers
from helpers import gap
from helpers import gradients
from helpers import linear_loss
from helpers import plain_loss
from helpers import Weight

X = np.random.default_rng(0).normal(size=(8, 3)).astype('f')
ROWS = np.ones((4, 64), 'f')
both_ways = pytest.mark.parametrize('scanned', [True, False])


def accumulate(scanned, loss_fn, k, model, superbatch, *args, **options):
  """With k, or without it on the same micro-batches."""
  if not scanned:
    batches = gradient.split(superbatch, k)
    superbatch = [jax.tree.map(lambda x, i=i: x[i], batches) for i in range(k)]
  return value_and_grad(loss_fn, k if scanned else None, **options)(
    model, superbatch, *args
  )


def squares(model, x):
  return (model(x) ** 2).sum(), len(x), ()


@both_ways
@pytest.mark.parametrize(
  'g, count, mean',
  [
    ([1, 2, 3, 4], None, 2.5),
    ([8, 99, 0, 0], [1, 0, 1, 2], 2),
    ([4, 8], [0.125, 0.375], 7),
    ([np.nan, 3], [0, 1], 3),
    ([np.nan, 3], [0, 0], 0),
  ],
)
def test_sums_are_divided_once_by_the_count(scanned, g, count, mean):
  (loss, _), grads = accumulate(
    scanned, linear_loss, 2, Weight(1.0), gradients(g, count)
  )
  assert (loss, grads['w'][...]) == (mean, mean)


@both_ways
def test_bfloat16_is_summed_in_float32_and_comes_back_as_it_was(scanned):
  _, grads = accumulate(
    scanned, plain_loss, 300, jnp.bfloat16(0), np.ones(300, jnp.bfloat16)
  )
  assert (grads, grads.dtype) == (1, jnp.bfloat16)


@both_ways
def test_float64_stays_float64(scanned):
  with helpers.x64():
    _, grads = accumulate(
      scanned, plain_loss, 3, jnp.float64(0), np.array([1, 1, 1 + 1e-12])
    )
    assert float(grads) == approx(1 + 1e-12 / 3, abs=1e-15)


@both_ways
@pytest.mark.parametrize('jit', [nnx.jit, lambda f: f])
def test_nnx_optimizer_with_tied_weights(scanned, jit):
  def make():
    layer = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    return nnx.Sequential(layer, nnx.tanh, layer)

  @jit
  def update(model, optimizer):
    optimizer.update(model, accumulate(scanned, squares, 4, model, X)[1])

  model = make()
  update(model, nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param))
  whole = nnx.grad(lambda m: squares(m, X)[0] / 8)(make())
  assert gap(nnx.state(model), optax.tree.sub(nnx.state(make()), whole)) < 1e-6


@both_ways
@pytest.mark.parametrize('jit', [jax.jit, lambda f: f])
def test_linen_train_state(scanned, jit):
  net = linen.Dense(2)
  state = train_state.TrainState.create(
    apply_fn=net.apply, params=net.init(jax.random.key(0), X), tx=optax.sgd(1.0)
  )

  def loss_fn(params, x):
    return squares(lambda x: net.apply(params, x), x)

  new = jit(
    lambda state: state.apply_gradients(
      grads=accumulate(scanned, loss_fn, 4, state.params, X)[1]
    )
  )(state)
  whole = jax.grad(lambda p: loss_fn(p, X)[0] / 8)(state.params)
  assert gap(new.params, optax.tree.sub(state.params, whole)) < 1e-6
  assert gap(new.params, state.params) > 0.1


@pytest.mark.parametrize(
  'pack',
  [
    lambda z, a: (z, [a]),
    lambda z, a: collections.OrderedDict(z=z, a=a),
    collections.namedtuple('Unsorted', 'z a'),
    lambda z, a: linen.FrozenDict(a=z, b={'c': a}),
  ],
)
def test_gradients_are_shaped_like_any_pytree(pack):
  def loss_fn(weights, g):
    z, a = jax.tree.leaves(weights)
    return (g * (z + 10 * a)).sum(), len(g), ()

  _, grads = value_and_grad(loss_fn, 2)(pack(1.0, 1.0), np.float32([1, 3]))
  assert grads == pack(2, 20)


@both_ways
@pytest.mark.parametrize('jit', [nnx.jit, lambda f: f])
def test_batchnorm_advances_in_place_and_skips_padding(scanned, jit):
  model = nnx.BatchNorm(1, momentum=0.9, rngs=nnx.Rngs(0))
  batch = np.float32([[0], [2], [10], [12], [7], [7]]), np.arange(6) < 4

  def loss_fn(model, batch):
    return model(batch[0]).sum(), batch[1].sum(), ()

  jit(lambda model: accumulate(scanned, loss_fn, 3, model, batch))(model)
  assert model.mean[0] == approx(1.19)


@both_ways
@pytest.mark.parametrize('rngs_as_argument', [False, True])
def test_stock_dropout_draws_a_new_mask_each_time(scanned, rngs_as_argument):
  def loss_fn(model, x, rngs):
    y = model.layers[1](model.layers[0](x), rngs=rngs)
    return y.sum(), 1, y != 0

  def masks(seed):
    rngs = nnx.Rngs(seed)
    own, passed = (None, rngs) if rngs_as_argument else (rngs, None)
    model = nnx.Sequential(
      nnx.Linear(1, 64, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=own)
    )
    return [
      np.array(mask).tobytes()
      for _ in range(2)
      for mask in accumulate(
        scanned, loss_fn, 4, model, np.ones((4, 1)), passed
      )[0][1]
    ]

  assert masks(0) == masks(0)
  assert len({*masks(0), *masks(1)}) == 16


@pytest.mark.parametrize(
  'scanned, jit, create',
  [
    (True, jax.jit, jax.random.key),
    (True, lambda f: f, jax.random.PRNGKey),
    (False, jax.jit, jax.random.PRNGKey),
    (False, lambda f: f, jax.random.key),
  ],
)
def test_a_key_gives_new_draws_whether_passed_or_closed_over(
  scanned, jit, create
):
  dropout = linen.Dropout(0.5, deterministic=False)

  @jit
  def masks(key):
    def loss_fn(w, x, passed):
      y = [dropout.apply({}, x, rngs={'dropout': r}) for r in (passed, key)]
      return (w * y[1]).sum(), 1, y

    return accumulate(scanned, loss_fn, 4, jnp.ones((1, 64)), ROWS, key)

  drawn = []
  for seed in 0, 1, 0:
    (_, (passed, closed)), grad = masks(create(seed))
    assert gap(passed, closed) == 0
    assert gap(grad, closed.mean(0)) == 0
    drawn += [np.array(x).tobytes() for x in closed]
  assert len(set(drawn)) == 8
  assert drawn[:4] == drawn[8:]


def noise(key):
  return jax.random.normal(key)


KEY, RAW = jax.random.key(0), np.uint32([0, 7])


@pytest.mark.parametrize(
  'scale',
  [
    lambda model: model.w[...] * noise(model.key),
    lambda model: model.w[...] * noise(model.rngs.default.key[...]),
    lambda model: model.w[...] * noise(nnx.Rngs(KEY)()),
    lambda model: model.w[...] * noise(RAW),
    lambda model: (
      model.w[...]
      * noise(jax.random.wrap_key_data(np.tile(RAW, 2), impl='rbg'))
    ),
    lambda model: jax.jit(jax.jit(lambda w: w * noise(KEY)))(model.w[...]),
    lambda model: jax.jit(jax.remat(lambda w: w * noise(RAW)))(model.w[...]),
  ],
)
def test_any_key_from_outside_the_batch_gives_new_draws(scale):
  def loss_fn(model, x):
    return (y := scale(model)), 1, y

  model = Weight(1.0)
  model.key, model.rngs = KEY, nnx.Rngs(0)
  (_, draws), grads = value_and_grad(loss_fn, 4)(model, X)
  assert len(set(draws.tolist())) == 4
  assert grads['w'][...] == approx(draws.mean())  # The backward pass agrees.


def test_a_key_that_is_out_of_reach_is_refused():
  def loss_fn(w, x):
    layer = jax.jit(lambda w: w * noise(KEY))
    return jax.lax.cond(w > 0, layer, jnp.sin, w), 1, ()

  with pytest.raises(ValueError, match='closes over a random key.*argument'):
    value_and_grad(loss_fn, 2)(1.0, X)


@pytest.mark.parametrize(
  'second',
  [
    lambda a, b, at: jnp.where(at[0] > 1, a, b),
    lambda a, b, at: jnp.stack([a, b])[at[0]],
    lambda a, b, at: jnp.concatenate([a[None], b[None]])[at][0],
    lambda a, b, at: jnp.stack([a, a]).at[at[0]].set(b)[1],
    lambda a, b, at: jax.lax.dynamic_update_slice(
      jnp.stack([a, a]), b[None], at
    )[1],
    lambda a, b, at: 0 + b,
  ],
)
def test_a_raw_key_is_followed_in_any_operand_and_an_index_is_not(second):
  def loss_fn(w, x, a, b, at):
    return w * x.sum(), 1, (noise(second(a, b, at)), at)

  keys, at = map(jax.random.PRNGKey, (0, 1)), jnp.uint32([1, 0])
  (_, (draws, seen)), _ = value_and_grad(loss_fn, 4)(1.0, X, *keys, at)
  assert len(set(draws.tolist())) == 4
  assert gap(seen, at) == 0


@both_ways
def test_values_seeds_and_the_batchs_keys_stay_as_they_are(scanned):
  value, pair = noise(KEY), np.uint32([3, 4])

  def loss_fn(w, keys, pair):
    draws = [value, noise(jax.random.key(0)), noise(keys[0])]
    return w * 1, 1, (jnp.stack(draws), pair, RAW)

  (_, (draws, pairs, raws)), _ = accumulate(
    scanned, loss_fn, 2, 1.0, jnp.stack([KEY, KEY]), pair
  )
  assert gap(draws, value) < 1e-6
  assert gap(pairs, pair) == 0
  assert gap(raws, RAW) == 0


@both_ways
def test_a_variable_among_the_arguments_carries_any_state(scanned):
  def loss_fn(w, x, state):
    mean = 0.9 * jax.tree.leaves(state)[0] + 0.1 * x.mean()
    nnx.update(state, nnx.Variable({'mean': mean}))
    return plain_loss(w, x)

  state = nnx.Variable({'mean': jnp.zeros(())})
  accumulate(scanned, loss_fn, 2, 1.0, np.float32([0, 2, 10, 12]), state)
  assert jax.tree.leaves(state) == [approx(1.19)]


def test_a_stock_convolution_in_a_scan_warns_on_a_cpu():
  if jax.default_backend() != 'cpu':
    pytest.skip('Only a CPU is slow at it.')
  stock, quick = (
    nnx.Conv(1, 2, (3,), rngs=nnx.Rngs(0), **options)
    for options in ({}, {'conv_general_dilated': quick_conv})
  )
  with pytest.warns(RuntimeWarning, match='quick_conv'):
    value_and_grad(squares, 2)(stock, X[..., None])

  with warnings.catch_warnings(action='error'):
    value_and_grad(squares, 2)(quick, X[..., None])
    value_and_grad(squares, 1)(stock, X[..., None])
    value_and_grad(squares)(stock, [X[..., None]])


def test_fp8_state_is_refused():
  weights = {'w': 1.0, '_overwrite_with_gradient': {'scale': 1.0}}
  with pytest.raises(ValueError, match='FP8'):
    value_and_grad(lambda m, g: plain_loss(m['w'], g), 2)(weights, X)


def test_one_micro_batch_takes_no_loop():
  programs = [
    jax.jit(value_and_grad(plain_loss, k)).lower(1.0, X).as_text()
    for k in (1, 2)
  ]
  assert ['while' in text for text in programs] == [False, True]


def test_mixed_precision_costs_one_copy_of_the_weights(monkeypatch):
  weights = [jnp.zeros((256, 256))] * 8
  tx, x = optax.adamw(0.1), np.ones((32, 256), jnp.bfloat16)

  def loss_fn(weights, x):
    for w in weights:
      x = jnp.tanh(x @ w.astype(x.dtype))
    return x.astype('float32').sum(), len(x), ()

  def scan(weights, x):
    return value_and_grad(loss_fn, 8)(weights, x)[1]

  def copies(gradient, x):
    def update(state, x):
      change, moments = tx.update(gradient(state[0], x), *state[::-1])
      return optax.apply_updates(state[0], change), moments

    peak = helpers.xla_peak(update, (weights, tx.init(weights)), x)
    return peak / sum(w.nbytes for w in weights)

  alone = copies(jax.grad(lambda w, x: loss_fn(w, x)[0]), x[:4])
  ours = copies(scan, x)
  assert ours < alone + 1.05

  # The control: without the barrier, XLA keeps the weights' casts alive.
  # That costs 0.15 copies here in JAX 0.10.2, and 0.07 in 0.12.1.
  monkeypatch.setattr(gradient, '_keep_in_loop', lambda tree, _: tree)
  assert copies(scan, x) > ours + 0.05


class Adapted(nnx.Module):
  def __init__(self, dtype, size=()):
    self.adapter = nnx.LoRAParam(jnp.zeros(()))
    self.base = nnx.Param(jnp.ones(size, dtype))


def adapted_loss(model, x):
  return (3 * model.adapter[...] + 4 * model.base[...].max()) * x.sum(), 1, ()


@both_ways
@pytest.mark.parametrize('dtype', [jnp.float32, jnp.bfloat16, jnp.int8])
def test_frozen_weights_get_no_gradient_and_do_not_count_in_clipping(
  scanned, dtype
):
  model = Adapted(dtype)
  tx = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0))
  _, grads = accumulate(
    scanned, adapted_loss, 2, model, np.ones(2, 'f'), wrt=nnx.LoRAParam
  )
  assert list(grads) == ['adapter']
  nnx.Optimizer(model, tx, wrt=nnx.LoRAParam).update(model, grads)
  assert (model.adapter[...], model.base[...]) == (-1, 1)


def test_nothing_is_kept_for_frozen_weights():
  def needs(wrt):
    program = jax.jit(value_and_grad(adapted_loss, 2, wrt=wrt)).lower(
      Adapted(jnp.float32, 2**18), np.ones(2, 'f')
    )
    sizes = program.compile().memory_analysis()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes

  assert needs(nnx.LoRAParam) < 2**17 < 2**20 < needs(nnx.Param)


def test_wrt_sees_the_models_own_paths():
  _, grads = value_and_grad(squares, 2, wrt=lambda path, _: path == ('bias',))(
    nnx.Linear(3, 1, rngs=nnx.Rngs(0)), X
  )
  assert list(grads) == ['bias']


def test_wrt_may_name_a_variable_that_is_no_param():
  class Prompt(nnx.Variable):
    pass

  model = Weight()
  model.w = Prompt(jnp.zeros(()))
  accumulated = value_and_grad(linear_loss, 2, wrt=Prompt)
  assert accumulated(model, gradients([1, 3]))[1]['w'][...] == 2


def test_a_generator_is_read_once_and_each_shape_is_traced_once_per_call():
  shapes = []

  def loss_fn(w, g):
    shapes.append(g.shape)
    return plain_loss(w, g)

  batches = (np.float32(g) for g in ([1], [2, 3], [4, 5]))
  assert value_and_grad(loss_fn)(jnp.zeros(()), batches)[1] == 3
  assert shapes == [(1,), (2,)]


def test_a_none_among_the_micro_batches_does_not_end_the_stream():
  def loss_fn(w, g):
    return (0 * w, 0, ()) if g is None else plain_loss(w, g)

  batches = [np.float32([1]), None, np.float32([5])]
  _, grad = value_and_grad(loss_fn)(0.0, batches)
  assert grad == 3


def test_the_result_is_the_same_pytree_as_jaxs():
  jaxs = jax.value_and_grad(lambda w: (w, ()), has_aux=True)(0.0)
  ours = value_and_grad(plain_loss, 2)(0.0, X)
  assert jax.tree.structure(ours) == jax.tree.structure(jaxs)


@both_ways
def test_extra_arguments_reach_every_micro_step_whole(scanned):
  def loss_fn(w, x, table, mode):
    assert mode == 'train'
    return w * table.sum() * len(x), len(x), ()

  table = np.float32([1, 2, 3, 4])
  assert accumulate(scanned, loss_fn, 2, 0.0, X[:4], table, 'train')[1] == 10


@both_ways
def test_aux_is_stacked_in_its_own_dtype(scanned):
  (_, aux), _ = accumulate(
    scanned,
    lambda w, g: (*plain_loss(w, g)[:2], {'max': g.max()}),
    2,
    0.0,
    np.int8([1, 5, 2, 3]),
  )
  assert (aux['max'].tolist(), aux['max'].dtype) == ([5, 3], np.int8)


@both_ways
def test_observe_sees_each_gradient_and_the_sum_so_far(scanned):
  batch = gradients([1, np.nan, 5], [1, 0, 3])
  (_, (_, seen)), grads = accumulate(
    scanned,
    linear_loss,
    3,
    Weight(1.0),
    batch,
    observe=lambda *trees: [tree['w'][...] for tree in trees],
  )
  assert np.array(seen).tolist() == [[1, 0, 15], [1, 1, 16]]
  assert grads['w'][...] == 4


def test_observing_in_place_is_refused():
  with pytest.raises(ValueError, match='In place.*`observe`'):
    value_and_grad(plain_loss, 2, in_place=True, observe=print)


def test_observe_gets_the_models_pytree_in_float32():
  (_, (_, seen)), _ = value_and_grad(
    lambda w, g: plain_loss(w['a'], g), 2, observe=lambda new, _: new
  )({'a': jnp.bfloat16(0)}, np.float32([1, 3]))
  assert (seen['a'].tolist(), seen['a'].dtype) == ([1, 3], jnp.float32)


def test_a_merged_model_shares_no_state_with_the_original():
  model, rngs = Weight(1.0), nnx.Rngs(0)
  flat = Flat(model, (rngs,), nnx.Param)
  copy, (copied_rngs,) = flat.merge(flat.arrays)
  copy.w[...] += 1
  copied_rngs()
  assert (model.w[...], rngs.default.count[...], copy.w[...]) == (1, 0, 2)


@pytest.mark.parametrize('create', [Weight, lambda: {'w': jnp.ones(())}])
def test_a_model_of_shapes_can_be_taken_apart(create):
  table = jax.ShapeDtypeStruct((3,), 'f')
  flat = Flat(nnx.eval_shape(create), (table, 'train'), nnx.Param)
  assert (flat.trained, [x.shape for x in flat.arrays]) == (1, [(), (3,)])
  assert flat.merge([1.0, 2.0])[1] == (2.0, 'train')


def test_temporaries_stay_flat_as_k_grows():
  model = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
  small, large = (
    jax.jit(value_and_grad(squares, k))
    .lower(model, np.zeros((k * 256, 32), 'f'))
    .compile()
    .memory_analysis()
    for k in (2, 32)
  )
  assert large.temp_size_in_bytes == approx(small.temp_size_in_bytes, rel=0.02)


@pytest.mark.parametrize(
  'result',
  [
    lambda x: x,
    lambda x: (x, {}),
    lambda x: (x, jnp.ones(2), {}),
    lambda x: (x * jnp.ones(2), 2, {}),
  ],
)
def test_a_loss_without_its_count_is_refused(result):
  with pytest.raises(TypeError, match='loss_fn must return.*count'):
    value_and_grad(lambda w, g: result(w * g.sum()), 2)(0.0, X)


@pytest.mark.parametrize(
  'k, superbatch, message',
  [
    (2, {'x': X, 'scale': 2.0}, r"superbatch\['scale'\].*extra argument"),
    (2, {'x': X, 'table': X[:4]}, r"superbatch\['table'\].*extra argument"),
    (2, {'x': X, 'key': np.zeros(2, 'uint32')}, 'key, which then gives new'),
    (2, (np.zeros((8, 4)), np.zeros(4)), 'examples on its first axis.*time'),
    (3, X, 'multiple of k'),
    (0, X, 'k = 0'),
    (None, X, 'give k'),
    (None, {'x': X}, 'give k'),
    (None, (X, X), 'give k'),
    (None, iter([]), 'at least one'),
  ],
)
def test_a_superbatch_of_the_wrong_kind_is_refused(k, superbatch, message):
  with pytest.raises(ValueError, match=message):
    value_and_grad(plain_loss, k)(0.0, superbatch)


@pytest.mark.parametrize(
  'model, wrt',
  [
    (Weight(), nnx.LoRAParam),
    ({}, nnx.Param),
    ({'w': 1.0}, nnx.LoRAParam),
    ({'w': 1.0, 'frozen': 2.0}, nnx.PathContains('w')),
  ],
)
def test_nothing_to_train_is_refused(model, wrt):
  with pytest.raises(ValueError, match='Nothing to train.*wrt'):
    value_and_grad(linear_loss, 1, wrt=wrt)(model, gradients([1]))


def test_integers_are_not_trained_and_are_no_loss():
  with pytest.raises(TypeError, match='model.steps.*int32.*extra argument'):
    value_and_grad(lambda m, g: plain_loss(m['w'], g), 2)(
      {'w': 1.0, 'steps': 3}, X
    )
  with pytest.raises(TypeError, match='loss must be.*float'):
    value_and_grad(lambda w, g: ((w > g).sum(), 1, ()), 2)(1.0, X)


def test_a_loss_that_couples_examples_can_be_pulled_back():
  def outputs(w, g):
    return jnp.stack([w * g, g], axis=1)

  def pull_back(w, batch):
    return (outputs(w, batch[0]) * batch[1]).sum(), 1 / 2, ()

  g = np.float32([0, 0, 2, 2])
  output_grads = jax.grad(lambda y: y.mean(0).prod())(outputs(1.0, g))
  assert value_and_grad(pull_back, 2)(1.0, (g, output_grads))[1] == 1
