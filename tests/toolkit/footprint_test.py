"""`footprint`, against arithmetic and XLA's own figures."""

import functools
import pathlib
import re
import types

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradaccum
from gradaccum.measure import advice, gpus, memory, xla_dump
import helpers

W = jax.ShapeDtypeStruct((512, 512), 'float32')  # 1 MiB.
MIB = 2**20


def words(report):
  return ' '.join(str(report).split())


def kinds(report):
  return {(x['shape'], str(x['dtype'])): x['count'] for x in report.largest}


def decay(w):
  return 0.9 * w


@pytest.mark.parametrize('donated, copies', [((), 2), ((0,), 1)])
def test_a_result_that_overwrites_its_argument_counts_once(donated, copies):
  report = gradaccum.footprint(jax.jit(decay, donate_argnums=donated), W)
  assert (report.arguments, report.peak) == (MIB, copies * MIB)
  assert report.largest == [
    {
      'shape': (512, 512),
      'dtype': 'float32',
      'count': copies,
      'bytes': copies * MIB,
    }
  ]
  assert ('1.00 MiB without donation' in words(report)) == (not donated)


@pytest.mark.skipif(jax.__version_info__ < (0, 8), reason='its pmap is no jit')
def test_a_pmap_is_sized_for_each_device():
  w = np.ones((jax.device_count(), *W.shape), 'f')
  assert gradaccum.footprint(jax.pmap(decay), w).peak == 2 * MIB


def test_donation_is_not_advised_where_no_argument_could_take_the_result():
  report = gradaccum.footprint(jax.jit(lambda w: jnp.tile(w, 2)), W)
  assert report.results == 2 * MIB and 'donat' not in str(report)


def test_logits_inside_a_loop_are_found_and_the_figures_add_up():
  def loss(w, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(
      w[tokens] @ w.T, tokens
    ).sum()

  def update(w, superbatch):
    return (
      w
      - jax.lax.scan(
        lambda total, x: (total + jax.grad(loss)(w, x), None), 0 * w, superbatch
      )[0]
    )

  args = jax.ShapeDtypeStruct((3000, 16), 'f'), np.zeros((4, 256), 'i')
  step = jax.jit(update, donate_argnums=0)
  report = gradaccum.footprint(step, *args)
  xla = step.lower(*args).compile().memory_analysis()
  assert report.peak == xla.argument_size_in_bytes + xla.temp_size_in_bytes
  assert report.peak == memory.peak_of(step, *args)
  assert report.largest[0]['shape'] == (256, 3000)
  assert kinds(report)[(3000, 16), 'float32'] >= 2  # With the accumulator.
  assert 0.8 < sum(x['bytes'] for x in report.largest) / report.peak <= 1

  tables = str(report).partition('To lower the peak')[0]
  peak, *figures = map(float, re.findall(r'([\d.]+) MiB', tables))
  assert sum(figures[:3]) == pytest.approx(peak, abs=0.02)
  assert sum(figures[3:6]) == pytest.approx(figures[0], abs=0.02)
  assert sum(figures[6:]) == pytest.approx(peak, abs=0.03)


def advice_for(step, *args):
  """Returns the entries in the list of what to try, in their order."""
  report = gradaccum.footprint(jax.jit(step), *args)
  return ' '.join(report.notes[-1].split()).split(' - ')[1:]


def test_the_advice_names_the_largest_temporary_and_its_share():
  def step(w, x):  # 4 MiB of logits, from arguments of 1 MiB and 4 KiB.
    return jnp.sort(w[:2].reshape(1024, 1) * x)[0, 0]

  first, second = advice_for(step, W, np.ones((1, 1024), 'f'))
  assert first.startswith('80% (4.00 MiB) is the largest temporary, ')
  assert 'float32[1024, 1024]' in first
  assert advice.CHUNKS in first
  assert second.startswith('20% (1.00 MiB) is the arguments')
  assert advice.WEIGHTS in second


def test_the_advice_for_many_layers_begins_with_their_activations():
  def loss(kernels, x):
    for kernel in kernels:
      x = jnp.tanh(x @ kernel)
    return x.sum()

  widths = range(32, 44)
  kernels = [np.ones((width, width + 1), 'f') for width in widths]
  first, *_ = advice_for(jax.grad(loss), kernels, np.ones((999, 32), 'f'))
  assert 'such as activations' in first
  assert 'nnx.remat' in first


def test_a_transposed_gradient_is_not_taken_for_an_activation():
  weight, gradient, activation = (
    memory.shard_of(np.zeros(shape, 'f')) for shape in [(8, 4), (4, 8), (2, 4)]
  )
  parts = advice.divide(200, [gradient, activation, activation], [weight])
  assert parts == (128, [activation, activation], 8)


def test_the_compilation_cache_hides_no_arrays_and_stays_on():
  folder = pathlib.Path(jax.config.jax_compilation_cache_dir)
  option = 'jax_persistent_cache_min_compile_time_secs'
  before = getattr(jax.config, option)
  jax.config.update(option, 0)
  try:
    step = jax.jit(lambda w: w + 17)
    memory.peak_of(step, W)
    assert all(gradaccum.footprint(step, W).largest for _ in range(2))
    cached = set(folder.iterdir())
    memory.peak_of(jax.jit(lambda w: w + 18), W)
    assert set(folder.iterdir()) > cached
  finally:
    jax.config.update(option, before)


def parts(report):
  return {path: size / MIB for path, size in report.parts.items() if size > 99}


def test_the_arguments_are_named_down_to_each_copy_of_the_weights():
  def create():
    first, second = (
      nnx.Linear(512, 512, use_bias=False, rngs=nnx.Rngs(0)) for _ in 'ab'
    )
    model = nnx.Sequential(first, second, first)  # Two of them are tied.
    tx = optax.MultiSteps(optax.adam(1.0), 2)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

  report = gradaccum.footprint(
    nnx.jit(lambda net, opt, *, batch: batch['x'].sum()),
    *nnx.eval_shape(create),
    batch={'x': np.zeros(W.shape)},
  )
  adam = 'opt.opt_state.inner_opt_state.0'
  assert parts(report) == {
    'net': 2,
    f'{adam}.mu': 2,
    f'{adam}.nu': 2,
    'opt.opt_state.acc_grads': 2,
    'batch.x': 1,
  }
  assert words(report).startswith('An estimate for one CPU.')
  assert f'{adam}.mu 2.00 MiB' in words(report)


def test_plain_arguments_are_named_too():
  weights = {'a': W, 'b': {'a': W}}
  state = {
    'params': weights,
    'opt': jax.eval_shape(optax.sgd(1.0, 0.9).init, weights),
  }
  report = gradaccum.footprint(jax.jit(lambda state, *more: 0), state, W)
  assert parts(report) == {
    'state.params': 2,
    'state.opt.0.trace': 2,
    'more.0': 1,
  }


def test_unread_arguments_count_and_static_ones_do_not():
  @functools.partial(jax.jit, static_argnums=0, static_argnames='mode')
  def step(name, w, nothing, unread, *, mode, scale):
    return (scale * w).sum()

  report = gradaccum.footprint(
    step, 'a', np.zeros(W.shape), None, W, mode='b', scale=2.0
  )
  assert report.arguments == 2 * MIB + 4


def test_arrays_that_the_step_closes_over_are_counted_or_mentioned():
  table = np.arange(2**18, dtype='f')
  report = gradaccum.footprint(
    jax.jit(lambda i: jnp.asarray(table)[i]), np.arange(4)
  )
  # Newer JAX passes them as arguments.
  assert (report.arguments < MIB) == ('leaves out 1.00 MiB' in words(report))


def test_every_dtype_is_named_as_in_numpy():
  names = ['bool', 'int8', 'uint32', 'bfloat16', 'float8_e4m3fn', 'complex64']
  report = gradaccum.footprint(
    jax.jit(lambda xs: [x[::-1] for x in xs]),
    [jax.ShapeDtypeStruct((64,), name) for name in names],
  )
  assert {str(x['dtype']) for x in report.largest} >= set(names)


def test_an_nnx_step_is_sized_alike_from_arrays_and_shapes():
  def create():
    model = nnx.Linear(
      512,
      512,
      use_bias=False,
      rngs=nnx.Rngs(0),
      kernel_init=nnx.initializers.zeros,
    )
    return model, nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)

  @nnx.jit
  def step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))

  x, (model, optimizer) = np.ones((2, 512), 'f'), create()
  report = gradaccum.footprint(step, model, optimizer, x)
  assert report.arguments == 2 * MIB + x.nbytes + 4
  assert '2.00 MiB without donation' in words(report)
  assert optimizer.step[...] == 0 and not model.kernel[...].any()
  shapes = nnx.eval_shape(create)
  assert gradaccum.footprint(step, *shapes, x).peak == report.peak


@pytest.mark.parametrize('w', [W, np.zeros(W.shape, 'f')])
def test_an_equinox_step_is_sized_from_arrays_or_shapes(w):
  eqx = pytest.importorskip('equinox')
  step = eqx.filter_jit(lambda model: model[1](model[0]), donate='all')
  report = gradaccum.footprint(step, (w, jnp.tanh))
  assert report.arguments == report.largest[0]['bytes'] == MIB
  assert report.peak == pytest.approx(MIB, abs=100)


def test_a_function_that_is_not_jitted_is_refused():
  with pytest.raises(TypeError, match='decay is not a jitted function'):
    gradaccum.footprint(decay, W)


def test_the_peak_prints_even_if_xla_lists_no_arrays(monkeypatch):
  monkeypatch.setattr(xla_dump, '_VALUE', re.compile('another format'))
  report = gradaccum.footprint(jax.jit(decay), W)
  assert report.largest == [] and 'peak is 2.00 MiB' in str(report)


@pytest.mark.parametrize(
  'text',
  [
    'Autotuning failed: old driver',
    'RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Used 20G of 15G hbm',
  ],
)
def test_a_compilers_refusal_comes_with_advice(monkeypatch, caplog, text):
  def fail(*_):
    raise jax.errors.JaxRuntimeError(text)

  monkeypatch.setattr(jax.stages.Lowered, 'compile', fail)
  assert memory.peak_of(jax.jit(decay), W) is None
  assert text in caplog.text
  with pytest.raises(jax.errors.JaxRuntimeError, match=f'(?s){text}.*gpu='):
    gradaccum.footprint(jax.jit(decay), W)


@pytest.mark.parametrize('name', ['rtx', '', True])
def test_an_unknown_gpu_lists_the_known_ones(name):
  with pytest.raises(ValueError, match="unknown.*'t4', 'l4', 'a100'.*'h100'"):
    gradaccum.footprint(jax.jit(decay), W, gpu=name)


@pytest.mark.parametrize(
  'version, problem',
  [(None, 'it is not installed'), ('0.1', 'jax-cuda12-pjrt is at 0.1')],
)
def test_an_absent_or_unmatched_compiler_says_what_to_install(
  monkeypatch, version, problem
):
  dist = types.SimpleNamespace(name='jax-cuda12-pjrt', version=version)
  plugins = [types.SimpleNamespace(name='xla_cuda12', dist=dist)]
  monkeypatch.setattr(
    gpus.metadata, 'entry_points', lambda group: plugins if version else []
  )
  gpus.devices.cache_clear()
  with pytest.raises(ImportError, match=f'{problem}.*gpu-compiler.*pip'):
    gradaccum.footprint(jax.jit(decay), W, gpu='L4')


SHARDED = """
import jax, optax, gradaccum

def loss_fn(w, x):
  return (x @ w).sum(), len(x), ()

for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
  mesh = jax.make_mesh((4,), ('x',), (kind,))
  layout = jax.NamedSharding(mesh, jax.P(None, 'x'))
  w = jax.ShapeDtypeStruct((512, 512), 'f', sharding=layout)
  with jax.set_mesh(mesh):
    report = gradaccum.footprint(jax.jit(lambda w, unread: 2 * w), w, w)
    assert (report.arguments, report.results) == (2**19, 2**18), report
    assert report.largest[0]['shape'] == (512, 128), report
    assert '0.25 MiB without donation' in str(report)

    x = jax.ShapeDtypeStruct((2, 512), 'f')
    for row in gradaccum.plan(loss_fn, w, optax.adam(1e-3), x).rows[1:]:
      parts = row['params'], row['optimizer_state'], row['accumulator']
      assert [round(size / 2**18, 2) for size in parts] == [1, 2, 1], row

step = jax.jit(lambda w: w.sum(), in_shardings=layout)
whole = jax.ShapeDtypeStruct((512, 512), 'f')
report = gradaccum.footprint(step, whole)
assert (report.arguments, report.parts) == (2**18, {}), report
assert report.device == 'each of 4 CPU devices'
"""


@pytest.mark.slow
def test_sharded_arrays_count_by_their_share_on_one_device():
  helpers.python('-c', SHARDED, JAX_NUM_CPU_DEVICES='4')
