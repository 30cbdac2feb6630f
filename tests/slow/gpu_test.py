"""Compiles for GPUs that are not there.

Where the extra `gpu-compiler` is absent, the first test installs it in a folder
of its own, and runs the others with that.
"""

from importlib import metadata
import json
import re

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from benchmarks import memory as example
import gradaccum
from gradaccum import multisteps
from gradaccum.measure import gpus
import helpers
import input_pipeline
import models
import train

HAS_COMPILER = any(
  'cuda' in x.name for x in metadata.entry_points(group='jax_plugins')
)
compiles = pytest.mark.skipif(not HAS_COMPILER, reason='the first test runs it')
pytestmark = pytest.mark.slow
MIB, SHAPE = 2**20, (512, 512)  # In float32, that is 1 MiB.


@pytest.mark.skipif(HAS_COMPILER, reason='it is installed')
def test_the_extra_is_all_that_the_others_need(tmp_path):
  helpers.python(
    '-m',
    'pip',
    'install',
    '-q',
    '--no-compile',
    '--prefix',
    tmp_path,
    '-r',
    'requirements-gpu-compiler.txt',
  )
  (packages,) = tmp_path.glob('lib/*/site-packages')
  assert not (packages / 'jax').exists(), 'It replaced JAX.'
  result = helpers.python(
    '-m', 'pytest', '-q', '-W', 'error', __file__, PYTHONPATH=str(packages)
  )
  assert ' passed' in result.stdout


def words(report):
  return ' '.join(str(report).split())


@compiles
@pytest.mark.parametrize('name', ['t4', 'L4', 'a100', 'a100-80GB', 'H100'])
def test_each_gpu_compiles_and_is_named(name):
  report = gradaccum.footprint(
    jax.jit(lambda w: 2 * w, donate_argnums=0), jnp.ones(SHAPE), gpu=name
  )
  assert report.device == f'one {name.upper()}' and report.peak == MIB
  assert report.largest[0]['shape'] == SHAPE
  assert re.search(f'estimate for one {name.upper()}.*within', words(report))


@compiles
def test_a_step_too_large_for_the_gpu_is_sized_all_the_same():
  w = jax.ShapeDtypeStruct((2**16, 2**16), 'f')
  report = gradaccum.footprint(jax.jit(lambda w: 2 * w), w, gpu='t4')
  assert report.peak == 2**35 and 'more than the 11,188 MiB' in words(report)


@compiles
def test_tied_weights_equinox_and_a_step_that_reads_nothing():
  layer = nnx.Linear(*SHAPE, use_bias=False, rngs=nnx.Rngs(0))
  tx = gradaccum.MultiSteps(optax.sgd(1.0), lambda step: step + 1)
  eqx, w = pytest.importorskip('equinox'), jnp.ones(SHAPE)
  for step, argument in (
    (nnx.jit(lambda net: net(jnp.ones(512))), nnx.Sequential(layer, layer)),
    (eqx.filter_jit(lambda pair: pair[1](pair[0])), (w, jnp.tanh)),
    (jax.jit(tx.init), w),
  ):
    report = gradaccum.footprint(step, argument, gpu='t4')
    assert (report.device, report.arguments) == ('one T4', MIB)


def sharded(kind, shape, *spec):
  mesh = jax.sharding.AbstractMesh((4,), ('x',), (kind,))
  layout = jax.NamedSharding(mesh, jax.P(*spec))
  return jax.ShapeDtypeStruct(shape, 'f', sharding=layout)


@compiles
def test_sharded_arguments_are_sized_for_as_many_gpus():
  w = sharded(jax.sharding.AxisType.Explicit, SHAPE, None, 'x')
  with jax.sharding.use_abstract_mesh(w.sharding.mesh):
    report = gradaccum.footprint(jax.jit(lambda w: 2 * w), w, gpu='h100')
  assert (report.device, report.peak) == ('each of 4 H100 devices', MIB / 2)

  report = gradaccum.plan(
    lambda w, x: ((x @ w).sum(), len(x), ()),
    sharded(jax.sharding.AxisType.Auto, SHAPE, None, 'x'),
    optax.adam(1.0),
    np.ones((2, 512), 'f'),
    gpu='t4',
  )
  assert (report.device, report.k) == ('each of 4 T4 devices', 1)
  assert report.rows[0]['params'] == MIB / 4


@compiles
@pytest.mark.parametrize('w', [np.ones(SHAPE, 'f'), None])
def test_a_step_that_names_the_cpu_is_never_reported_as_a_gpus(w):
  cpu = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), 'x'), jax.P())
  w = jax.device_put(np.ones(SHAPE, 'f'), cpu) if w is None else w
  step = jax.jit(lambda w: 2 * w, out_shardings=cpu)
  with pytest.raises(ValueError, match='own devices|incompatible devices'):
    gradaccum.footprint(step, w, gpu='t4')


@compiles
def test_a_stock_convolution_gets_no_warning_that_is_meant_for_a_cpu():
  accumulate = gradaccum.value_and_grad(
    lambda net, x: (net(x).sum(), len(x), ()), 2
  )
  net = nnx.Conv(1, 4, (3, 3), rngs=nnx.Rngs(0))
  step, x = nnx.jit(accumulate), np.ones((2, 8, 8, 1), 'f')
  assert gradaccum.footprint(step, net, x, gpu='t4').peak


@compiles
def test_plan_finds_the_k_that_fits_the_gpus_memory():
  def loss_fn(w, x):  # The barrier keeps 4 GiB for each example.
    return jax.lax.optimization_barrier(jnp.outer(x, w)).sum(), len(x), ()

  report = gradaccum.plan(
    loss_fn,
    jax.ShapeDtypeStruct((2**15,), 'f'),
    optax.sgd(0.1),
    jax.ShapeDtypeStruct((2, 2**15), 'f'),
    gpu='t4',
  )
  whole, scan = (row['peak'] / MIB for row in report.rows[:2])
  assert report.k == 2 and scan < report.memory_limit_mb < whole
  assert report.memory_limit_mb == gpus.limit_mb('t4')


def attention_loss(w, x):
  x = (x @ w).astype(jnp.bfloat16)
  return jax.nn.dot_product_attention(x, x, x).sum(dtype='f'), len(x), ()


ATTENTION_INPUTS = np.ones((8, 8), 'f'), np.ones((2, 16, 2, 8), 'f')
NO_BFLOAT16 = '(?s)ALG_DOT_BF16.*has no bfloat16.* float16.*an L4'


@compiles
def test_footprint_explains_that_a_t4_has_no_bfloat16():
  with pytest.raises(jax.errors.JaxRuntimeError, match=NO_BFLOAT16):
    gradaccum.footprint(jax.jit(attention_loss), *ATTENTION_INPUTS, gpu='t4')


@compiles
def test_plan_explains_that_a_t4_has_no_bfloat16():
  w, x = ATTENTION_INPUTS
  with pytest.raises(jax.errors.JaxRuntimeError, match=NO_BFLOAT16):
    gradaccum.plan(attention_loss, w, optax.sgd(0.1), x, gpu='t4')


@compiles
@pytest.mark.parametrize('gpu, dtype', [('t4', 'float16'), ('l4', 'bfloat16')])
def test_the_cures_for_a_lack_of_bfloat16_compile(gpu, dtype):
  x = jax.ShapeDtypeStruct((2, 16, 2, 8), dtype)
  step = jax.jit(jax.nn.dot_product_attention)
  assert gradaccum.footprint(step, x, x, x, gpu=gpu).peak


def with_cond(due, function, carry):
  return jax.lax.cond(due, function, lambda x: x, carry)


@compiles
@pytest.mark.parametrize(
  'gpu, inner',
  [
    ('h100', optax.adamw(1e-3)),
    ('t4', optax.apply_if_finite(optax.lion(1e-3), 9)),
  ],
)
def test_multisteps_needs_no_more_than_optaxs(monkeypatch, gpu, inner):
  def peak(wrap):
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
      optimizer.update(model, nnx.grad(lambda m: (m(x) ** 2).mean())(model))

    def create():
      model = models.MLP(nnx.Rngs(0))
      return model, nnx.Optimizer(model, wrap(inner, 8), wrt=nnx.Param)

    x = jax.ShapeDtypeStruct((32, 784), 'f')
    return gradaccum.footprint(step, *nnx.eval_shape(create), x, gpu=gpu).peak

  bound = 1.03 * peak(optax.MultiSteps)
  assert peak(gradaccum.MultiSteps) <= bound
  if gpu == 'h100':  # The control.
    monkeypatch.setattr(multisteps, '_run_if', with_cond)
    assert peak(gradaccum.MultiSteps) > bound


@compiles
def test_the_examples_steps_compile_for_a_t4_and_save_memory():
  config = helpers.make_config(norm='batch', dropout_rate=0.1)
  model = train.create_model(config)
  tx, _ = train.create_optimizer(config, 9)
  superbatch = next(
    input_pipeline.batches(input_pipeline.load('sample')[0], 512)
  )
  micro_batches = input_pipeline.cut(superbatch, 8)
  batch = input_pipeline.unstack(micro_batches)[0]

  def peak(step, *args):
    return gradaccum.footprint(step, model, *args, gpu='t4').peak

  plain = nnx.Optimizer(model, tx, wrt=nnx.Param)
  summing = nnx.Optimizer(
    model, train.switch('multisteps', tx, 8).tx, wrt=nnx.Param
  )
  zeros = optax.tree.zeros_like(nnx.state(model, nnx.Param))
  whole = peak(train.scan_update, plain, input_pipeline.cut(superbatch, 1))
  scan = peak(train.scan_update, plain, micro_batches)
  multisteps = peak(train.multisteps_turn, summing, batch, 512)
  loop = peak(train.loop_turn, zeros, batch)
  assert whole > 2 * max(scan, multisteps, loop)
  assert multisteps == pytest.approx(scan, rel=0.1)  # As the manual says.


manuals_version = pytest.mark.skipif(
  jax.__version__ != '0.10.2', reason="the manual's figures are another JAX's"
)


def peaks_in_the_manual():
  """Returns the T4's column of the worked example's table, in MiB."""
  page = helpers.page('docs/memory.md')
  table = page.partition('\n| change | T4 |')[2].partition('\n\n')[0]
  cells = re.findall(r'^\|[^|]+\| ([\d,]+) \|', table, re.M)
  return [int(cell.replace(',', '')) for cell in cells]


@compiles
def test_donation_cures_the_second_notebooks_multisteps_on_a_t4(capsys):
  cells = json.loads(helpers.page('notebooks/your_model.ipynb'))['cells']
  sources = [''.join(x['source']) for x in cells if x['cell_type'] == 'code']
  first_section = [source for source in sources if 'BUDGET_MIB' in source]
  code = '\n'.join(sources[1:3] + first_section)
  code = code.replace('%matplotlib inline', '')
  code = code.replace("jax.default_backend() == 'gpu'", 'True')
  with jax.default_matmul_precision('highest'):
    exec(code, {})

  verdicts = re.findall('(.*): .* on one T4', capsys.readouterr().out)
  assert verdicts == ['It fits', 'OUT OF MEMORY', 'It fits', 'It fits']


@compiles
@manuals_version
@pytest.mark.parametrize('position', [1, 2], ids=['footprint', 'plan'])
def test_the_manual_shows_what_is_printed(capsys, position):
  blocks = helpers.code_blocks('docs/memory.md', 'python')
  with jax.default_matmul_precision(None):
    exec(blocks[0] + blocks[position], {})
  shown = helpers.code_blocks('docs/memory.md', 'text')[position]
  assert capsys.readouterr().out == shown


@compiles
@manuals_version
def test_the_manuals_table_has_the_peak_after_each_change():
  # To save time, take the first three from the output that was just checked.
  shown = helpers.code_blocks('docs/memory.md', 'text')[2]
  rows = re.findall(r'(\S+) MiB +(\S+) MiB +(?:yes|\S+ MiB over)', shown)
  (at_first, donated), (_, split), *_ = rows
  peaks = [float(x.replace(',', '')) for x in (at_first, donated, split)]

  with jax.default_matmul_precision(None):
    for source in list(example.programs().values())[3:]:
      peaks.append(example.peak_mib(example.run(source), 't4'))
  assert [round(peak) for peak in peaks] == peaks_in_the_manual()
