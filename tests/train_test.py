"""Whole runs on a tiny data set: what they return, print and write."""

import json
import logging
import os
import re
import shutil
import sys
import types

from flax import nnx
import jax
import numpy as np
import optax
import pytest
from pytest import approx

import helpers
from helpers import gap
from helpers import lines
from helpers import make_config
import input_pipeline
from support import events, files, plots
import train

pytestmark = pytest.mark.usefixtures('tiny_sample')
BYTES = 'bytes_before', 'bytes_after_forward', 'bytes_after_backward'


@pytest.fixture(scope='module')
def run(example, tmp_path_factory):
  """A run of main.py under `multisteps`, with warnings as errors."""
  path = tmp_path_factory.mktemp('run')
  config = make_config(accumulation='MultiSteps', trace_every=4)
  result = helpers.python(
    '-W',
    'error',
    'main.py',
    f'--workdir={path}',
    *helpers.flags(config),
    cwd=example,
  )
  return types.SimpleNamespace(
    path=path,
    out=result.stdout,
    err=result.stderr,
    metrics=lines(path / 'metrics.jsonl'),
    trace=lines(path / 'trace.jsonl'),
    sizes=json.loads((path / 'memory.json').read_text()),
  )


def test_console_is_quiet_and_narrow(run):
  assert run.err == ''
  assert '\r' not in run.out
  ours = [line for line in run.out.splitlines() if str(run.path) not in line]
  assert max(map(len, ours)) <= 100
  assert re.findall(r'^update (\d+),', run.out, re.M) == ['1', '3']
  assert f'Test accuracy: {run.metrics[-1]["test_accuracy"]:.2%}' in run.out


def test_first_table_can_be_checked_by_hand(run):
  first = run.out.partition('update 3,')[0]
  rows = [row.split() for row in re.findall(r'^ +\d +\d .*', first, re.M)]
  _, count, loss, gradient, accumulator, value, *memory = np.array(
    rows, float
  ).T
  assert accumulator == approx(gradient.cumsum(), abs=2e-4)

  def line(label):
    return np.array(re.search(f'^{label} (.*)', first, re.M)[1].split(), float)

  mean = line('sum / count')
  assert mean == approx([16, loss.sum() / 16, accumulator[-1] / 16], abs=2e-4)
  assert count.sum() == 16
  assert line('whole batch')[:3] == approx(mean)
  assert 'at rate 0.005' in first
  assert value == approx([0, 0, 0, -0.005 * mean[2]], abs=1e-6)
  assert float(re.search(r'differ by (\S+) of', first)[1]) < 1e-6
  assert 'explain' not in run.out

  observed = [[row[name] / 2**20 for row in run.trace[:4]] for name in BYTES]
  assert memory == approx(np.array(observed), abs=0.006)
  assert 'mini_step: [1, 2, 3, 0]' in first


def test_the_closing_table_sets_the_strategies_side_by_side(run):
  assert re.search('scan, 4 x 4 +multisteps, 4 x 4 +whole batch', run.out)
  peaks = re.search('^ *peak (.*)', run.out, re.M)[1].split()
  assert list(map(float, peaks[1:])) == approx(
    [x['peak'] / 2**20 for x in (run.sizes, run.sizes['whole_batch'])],
    abs=0.006,
  )
  before = re.search('before a pass (.*)', run.out)[1].split()
  assert float(before[0]) == approx(
    run.trace[0]['bytes_before'] / 2**20, abs=0.006
  )
  assert float(before[2]) == approx(
    run.trace[3]['whole_batch']['bytes_before'] / 2**20, abs=0.006
  )
  for part in 'params', 'optimizer_state', 'accumulator':
    assert run.sizes[part] == approx(4 * 824_458, abs=8)


@pytest.mark.parametrize('name', helpers.ALL)
def test_a_peak_is_xlas_own(name):
  k = 1 if name == 'none' else 4
  model = helpers.small_model(make_config())
  tx = optax.adam(1.0)
  sizes = helpers.estimator(train.switch, model, tx, 16).sizes(name, k)

  optimizer = nnx.Optimizer(model, train.switch(name, tx, k).tx, wrt=nnx.Param)
  superbatch = next(
    input_pipeline.batches(input_pipeline.load('sample')[0], 16)
  )
  batches = input_pipeline.cut(superbatch, k)
  one = input_pipeline.unstack(batches)[0]
  if name == 'multisteps':
    peak = helpers.peak_of(
      train.multisteps_turn.lower(model, optimizer, one, 16.0)
    )
  elif name == 'loop':
    zeros = optax.tree.zeros_like(nnx.state(model, nnx.Param))
    peak = helpers.peak_of(train.loop_turn.lower(model, zeros, one))
    peak += sizes['optimizer_state']  # It waits outside that call.
  else:
    peak = helpers.peak_of(train.scan_update.lower(model, optimizer, batches))
  assert sizes['micro_step_peak'] == approx(peak, abs=200)


def test_memory_is_measured_for_the_printed_updates(run):
  for row in run.trace[:8]:
    assert row['bytes_after_forward'] > row['bytes_before']
    assert row['bytes_after_backward'] - row['bytes_before'] == approx(
      4 * 824_458, abs=64
    )
  assert not any(row.get('bytes_before') for row in run.trace[8:])
  assert run.trace[7]['difference'] < 1e-6  # The short superbatch.


def test_reference_lists_every_field(run):
  text = helpers.page('docs/reference.md')
  stored = [
    json.loads((run.path / name).read_text())
    for name in ('memory.json', 'run.json')
  ]
  fields = {key for line in run.trace + run.metrics + stored for key in line}
  assert [field for field in fields if f'`{field}`' not in text] == []


def test_trace(run):
  assert [row['update'] for row in run.trace] == [1] * 4 + [3] * 4 + [5] * 4
  short = run.trace[4:8]
  assert [row['examples'] for row in short] == [4, 4, 0, 0]
  assert [row['examples_seen'] for row in short] == [36, 40, 40, 40]
  assert [row['applied'] for row in short] == [False, False, False, True]
  assert [row['gradient_step'] for row in short] == [2, 2, 2, 3]
  assert short[3]['loss'] is short[3]['grad_norm'] is None
  assert short[3]['accum_norm'] == approx(short[1]['accum_norm'])
  assert short[3]['accum_norm'] == approx(short[3]['whole_batch']['grad_norm'])


def test_metrics_score_every_example(run):
  assert [(m['epoch'], m['updates'], m['examples']) for m in run.metrics] == [
    (1, 3, 40),
    (2, 6, 40),
  ]
  test = input_pipeline.load('sample')[1]
  logits = jax.jit(lambda model: model(np.float32(test.images / 255)))(
    train.load_model(run.path)
  )
  loss = optax.softmax_cross_entropy_with_integer_labels(logits, test.labels)
  assert run.metrics[-1]['test_loss'] == approx(loss.mean().item(), rel=1e-5)
  assert run.metrics[-1]['test_accuracy'] == approx(
    np.mean(logits.argmax(1) == test.labels)
  )


def test_tensorboard_reads_the_same_figures(run):
  pytest.importorskip('tensorboardX')
  series = helpers.events(run.path)
  assert series['test_loss'] == [
    (m['examples_seen'], approx(m['test_loss'])) for m in run.metrics
  ]
  assert series['trace/grad_norm'] == [
    (row['examples_seen'], approx(row['grad_norm']))
    for row in run.trace
    if row['examples']
  ]


def test_events_have_the_time_of_day(run):
  reading = pytest.importorskip(
    'tensorboard.backend.event_processing.event_accumulator'
  )
  [event, _] = (
    reading.EventAccumulator(str(run.path)).Reload().Scalars('test_loss')
  )
  assert event.wall_time == approx(
    (run.path / 'metrics.jsonl').stat().st_mtime, abs=600
  )


@pytest.mark.parametrize('name', ['curves.png', 'trace.png'])
def test_the_last_lines_name_the_pictures(run, name):
  assert (run.path / name).read_bytes().startswith(b'\x89PNG')
  assert str(run.path / name) in ''.join(run.out.splitlines()[-3:])


def test_the_curves_have_a_point_for_each_traced_update(run):
  training, test = plots.curves([run.path]).axes[0].lines
  assert list(test.get_ydata()) == [line['test_loss'] for line in run.metrics]
  assert list(training.get_xdata()) == [16, 40, 72]
  assert training.get_ydata()[0] == approx(
    sum(row['loss_sum'] for row in run.trace[:4]) / 16
  )


def test_the_picture_shows_the_first_table(run):
  sums, means, memory = plots.first_update(run.path).axes
  rows = run.trace[:4]
  whole = rows[-1]['whole_batch']
  assert [bar.get_height() for bar in sums.patches] == approx(
    [row['watched_grad_sum'] for row in rows]
  )
  assert [bar.get_y() + bar.get_height() for bar in sums.patches] == approx(
    [row['watched_accumulator'] for row in rows]
  )
  assert [bar.get_height() for bar in means.patches] == [
    rows[-1]['watched_mean'],
    whole['watched_grad'],
  ]
  tooth, teeth = memory.lines
  assert list(teeth.get_ydata() * 2**20) == [
    row[name] for row in rows for name in BYTES
  ]
  assert list(tooth.get_ydata() * 2**20) == [whole[name] for name in BYTES]


def test_a_workdirs_name_stays_text_in_the_picture(run, tmp_path):
  shutil.copytree(run.path, path := tmp_path / '_run_$a_$b')
  figure = plots.curves([path])
  figure.draw_without_rendering()
  [label] = figure.axes[0].get_legend().texts
  assert label.get_text() == r'_run_\$a_\$b'


@pytest.mark.usefixtures('small_model')
def test_flipping_the_switch_keeps_the_earlier_run(tmp_path, caplog):
  (tmp_path / 'notes.txt').write_text('mine')
  (tmp_path / 'run_1').mkdir()
  config = make_config(num_epochs=1, trace_every=0, max_updates=1)
  first = train.train_and_evaluate(config, tmp_path)
  before = helpers.snapshot(tmp_path)
  config.accumulation = 'none'
  assert gap(train.train_and_evaluate(config, tmp_path), first) < 1e-6
  assert before.pop(tmp_path / 'notes.txt') == b'mine'
  assert (tmp_path / 'notes.txt').exists()
  assert helpers.snapshot(tmp_path / 'run_2') == {
    tmp_path / 'run_2' / path.relative_to(tmp_path): body
    for path, body in before.items()
  }
  assert lines(tmp_path / 'trace.jsonl') == []
  assert not [r for r in caplog.records if r.levelno >= logging.WARNING]


@pytest.mark.usefixtures('small_model')
def test_nothing_compiles_after_the_first_epoch(tmp_path, monkeypatch):
  compiled, at_each_test = [], []

  def counting_evaluate(*args, evaluate=train.evaluate):
    scores = evaluate(*args)
    at_each_test.append(sum('jaxpr_to_mlir' in event for event in compiled))
    return scores

  monkeypatch.setattr(train, 'evaluate', counting_evaluate)
  jax.clear_caches()  # Earlier tests' programs would hide a late one.
  jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: compiled.append(event)
  )
  train.train_and_evaluate(make_config(num_epochs=3), tmp_path)
  assert at_each_test[2] == at_each_test[0] > 0


@pytest.mark.usefixtures('small_model')
def test_other_options_and_a_batch_larger_than_the_data(
  tmp_path, capsys, monkeypatch
):
  monkeypatch.setattr(events, 'is_available', lambda: False)
  monkeypatch.setattr(sys.stdout, 'isatty', lambda: True)
  config = make_config(
    norm='batch',
    optimizer='adamw',
    learning_rate=1e-2,
    dropout_rate=0.1,
    accumulation='loop',
    batch_size=64,
    num_epochs=3,
  )
  model = train.train_and_evaluate(config, tmp_path)
  out, metrics = capsys.readouterr().out, lines(tmp_path / 'metrics.jsonl')
  assert 'explain that: BatchNorm, which sees one micro-batch at a time.' in out
  assert '\r' in out  # The progress bar.
  assert [m['examples'] for m in metrics] == [40] * 3
  assert metrics[-1]['train_loss'] < metrics[0]['train_loss']
  images = np.float32(input_pipeline.load('sample')[1].images / 255)
  assert gap(model(images)[:2], model(images[:2])) < 1e-4  # Eval mode.
  assert gap(train.load_model(tmp_path), model) == 0


@pytest.mark.usefixtures('small_model')
def test_divergence_stops_the_run_and_is_not_saved(tmp_path):
  config = make_config(learning_rate=1e30, trace_every=0)
  with pytest.raises(FloatingPointError, match='update 2, micro-step 1 of 4'):
    train.train_and_evaluate(config, tmp_path)
  assert not list(tmp_path.glob('checkpoints/*'))


@pytest.mark.usefixtures('small_model')
def test_no_updates_and_an_accelerators_own_figures(
  tmp_path, capsys, monkeypatch
):
  stats = {
    'bytes_limit': 2**35,
    'peak_bytes_in_use': 2**30,
    'peak_bytes_reserved': 2**32,
  }
  monkeypatch.setattr(type(jax.devices()[0]), 'memory_stats', lambda _: stats)
  model = train.train_and_evaluate(make_config(max_updates=0), tmp_path)
  assert not model.dense2.bias[...].any()
  assert re.search(
    '(?s)in_use.* 1024.00 MiB.*reserved.* 4096.00 MiB', capsys.readouterr().out
  )
  sizes = json.loads((tmp_path / 'memory.json').read_text())
  assert sizes['peak_bytes_reserved'] == 2**32


@pytest.mark.parametrize('name', ['scan', 'multisteps'])
@pytest.mark.usefixtures('small_model')
def test_watching_leaves_the_weights_alone(tmp_path, name):
  traced, untraced = (
    train.train_and_evaluate(
      make_config(accumulation=name, num_epochs=1, trace_every=n), tmp_path
    )
    for n in (1, 0)
  )
  assert gap(traced, untraced) == 0


@pytest.mark.usefixtures('small_model')
def test_what_would_not_fit_is_skipped_with_a_word(
  tmp_path, capsys, monkeypatch
):
  config = make_config(batch_size=4096, accum_steps=8, max_updates=1)

  def run(limit):
    monkeypatch.setattr(
      type(jax.devices()[0]), 'memory_stats', lambda _: {'bytes_limit': limit}
    )
    train.train_and_evaluate(config, tmp_path)
    return capsys.readouterr().out, lines(tmp_path / 'trace.jsonl')[-1]

  out, row = run(2**40)
  assert 'Skipped' not in out
  assert row['difference'] < 1e-6
  sizes = json.loads((tmp_path / 'memory.json').read_text())
  out, row = run(2 * sizes['peak'] + 1)
  assert 'Skipped the whole batch' in out
  assert row['bytes_before']
  assert not row.get('difference')
  out, row = run(sizes['peak'])
  assert 'Skipped the replay' in out
  assert 'sum / count' in out
  assert not row.get('bytes_before')


@pytest.mark.parametrize(
  'rows, skipped, error',
  [(4, 'replay', jax.errors.JaxRuntimeError), (16, 'whole batch', ValueError)],
)
@pytest.mark.usefixtures('small_model')
def test_a_replay_that_runs_out_of_memory_stops_nothing(
  tmp_path, capsys, monkeypatch, rows, skipped, error
):
  def exhausted(score, model, batch, held, passes=train.tracing.passes):
    if len(batch['mask']) >= rows:
      raise error('RESOURCE_EXHAUSTED: Out of memory')
    return passes(score, model, batch, held)

  config = make_config(max_updates=1)
  expected = train.train_and_evaluate(config, tmp_path)
  monkeypatch.setattr(train.tracing, 'passes', exhausted)
  assert gap(train.train_and_evaluate(config, tmp_path), expected) == 0
  assert f'Skipped the {skipped}: RESOURCE_EXHAUSTED' in capsys.readouterr().out
  last = lines(tmp_path / 'trace.jsonl')[-1]
  assert bool(last['bytes_before']) == (skipped == 'whole batch')


@pytest.mark.usefixtures('small_model')
def test_a_compiler_that_refuses_the_whole_batch_stops_nothing(
  tmp_path, capsys, monkeypatch
):
  def refuse(lowered, *args, compile_=jax.stages.Lowered.compile):
    if '<12x784' in lowered.as_text():
      raise jax.errors.JaxRuntimeError('RESOURCE_EXHAUSTED: Ran out of memory')
    return compile_(lowered, *args)

  monkeypatch.setattr(jax.stages.Lowered, 'compile', refuse)
  train.train_and_evaluate(make_config(batch_size=12, max_updates=1), tmp_path)
  assert 'Skipped the whole batch' in capsys.readouterr().out
  sizes = json.loads((tmp_path / 'memory.json').read_text())
  assert sizes['peak']
  assert sizes['whole_batch']['peak'] is None


@pytest.mark.usefixtures('small_model')
def test_a_bug_in_the_replay_is_not_skipped(tmp_path, monkeypatch):
  def buggy(*_):
    raise ValueError('a bug of the reader')

  monkeypatch.setattr(train.tracing, 'passes', buggy)
  with pytest.raises(ValueError, match='a bug of the reader'):
    train.train_and_evaluate(make_config(max_updates=1), tmp_path)


@pytest.mark.usefixtures('small_model')
def test_a_bug_in_compiling_is_not_taken_for_lack_of_memory(
  tmp_path, monkeypatch
):
  def refuse(*_):
    raise jax.errors.JaxRuntimeError('UNIMPLEMENTED: no such operation')

  monkeypatch.setattr(jax.stages.Lowered, 'compile', refuse)
  with pytest.raises(jax.errors.JaxRuntimeError, match='UNIMPLEMENTED'):
    train.train_and_evaluate(make_config(max_updates=1), tmp_path)


@pytest.mark.usefixtures('small_model')
def test_a_back_end_without_estimates_or_a_limit_still_trains(
  tmp_path, capsys, monkeypatch
):
  monkeypatch.setattr(jax.stages.Compiled, 'memory_analysis', lambda _: None)
  monkeypatch.setattr(
    type(jax.devices()[0]), 'memory_stats', lambda _: {'num_allocs': 1}
  )
  train.train_and_evaluate(make_config(max_updates=1), tmp_path)
  assert re.search('peak +unavailable', capsys.readouterr().out)
  assert helpers.newest(tmp_path) == 1


@pytest.mark.usefixtures('small_model')
def test_the_devices_peak_is_read_before_the_other_columns_compile(
  tmp_path, monkeypatch
):
  stats = {'peak_bytes_in_use': 1}

  def autotune(lowered, *args, compile_=jax.stages.Lowered.compile):
    stats['peak_bytes_in_use'] = 2**30
    return compile_(lowered, *args)

  monkeypatch.setattr(
    type(jax.devices()[0]), 'memory_stats', lambda _: dict(stats)
  )
  monkeypatch.setattr(jax.stages.Lowered, 'compile', autotune)
  train.train_and_evaluate(make_config(max_updates=1, trace_every=0), tmp_path)
  assert (
    json.loads((tmp_path / 'memory.json').read_text())['peak_bytes_in_use'] == 1
  )


def test_all_of_the_table_is_at_the_precision_that_trains(tmp_path):
  precisions = set()

  def loss_fn(model, batch):
    precisions.add(jax.config.jax_default_matmul_precision)
    return train.loss_fn(model, batch)

  fork = helpers.fork(create_model=helpers.small_model, loss_fn=loss_fn)
  with jax.default_matmul_precision('tensorfloat32'):
    fork.train_and_evaluate(make_config(max_updates=1), tmp_path)
  assert precisions == {'tensorfloat32'}


@pytest.mark.usefixtures('small_model')
def test_a_long_table_shows_its_first_and_last_rows(tmp_path, capsys):
  config = make_config(batch_size=32, accum_steps=32, max_updates=1)
  train.train_and_evaluate(config, tmp_path)
  shown = re.findall(r'^ +(\d+) +1 ', capsys.readouterr().out, re.M)
  assert shown == ['1', '2', '3', '4', '29', '30', '31', '32']
  assert len(lines(tmp_path / 'trace.jsonl')) == 32


@pytest.mark.skipif(sys.platform != 'linux', reason='others refuse such names')
@pytest.mark.usefixtures('small_model')
def test_a_workdir_whose_name_is_not_utf8(tmp_path, capsys):
  path = tmp_path / os.fsdecode(b'caf\xe9')
  train.train_and_evaluate(make_config(max_updates=1, trace_every=0), path)
  assert 'caf?' in capsys.readouterr().out
  plots.curves([path]).draw_without_rendering()
  assert train.load_model(path).dense2.bias[...].any()


def test_json_is_strict_at_any_depth():
  text = files.to_json(
    {'a': [np.nan], 'b': np.array([np.inf, 1]), 'c': '": NaN'}
  )
  assert json.loads(text) == {'a': [None], 'b': [None, 1], 'c': '": NaN'}
