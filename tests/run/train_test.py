"""Whole runs on a tiny data set: what they return, print and write."""

import itertools
import json
import logging
import re
import sys
import time
import types

import jax
import numpy as np
import optax
import pytest
from pytest import approx

from gradaccum.errors import DivergedError
from gradaccum.measure import memory
from gradaccum.measure.record import BYTES
from gradaccum.mnist import data
import helpers
from helpers import gap
from helpers import lines
from helpers import make_config
import train


@pytest.fixture(scope='module')
def run(tiny, tmp_path_factory):
  """A run of main.py under `multisteps`, with warnings as errors."""
  path = tmp_path_factory.mktemp('run')
  config = make_config(tiny, accumulation='MultiSteps', trace_every=4)
  result = helpers.python(
      '-W', 'error', 'main.py', f'--workdir={path}', *helpers.flags(config))
  return types.SimpleNamespace(
      path=path, out=result.stdout, err=result.stderr,
      metrics=lines(path / 'metrics.jsonl'), trace=lines(path / 'trace.jsonl'))


def test_console_is_quiet_and_narrow(run):
  assert run.err == ''
  assert '\r' not in run.out
  folder = str(run.path.parent)
  ours = [line for line in run.out.splitlines() if folder not in line]
  assert max(map(len, ours)) <= 100
  assert '3 updates per epoch, the last of 8 examples' in run.out
  assert '824,458 parameters' in run.out and 'noise' not in run.out
  assert re.findall(r'^update (\d+):', run.out, re.M) == ['1', '3']
  assert f'Test accuracy: {run.metrics[-1]["test_accuracy"]:.2%}' in run.out


def test_first_table_can_be_checked_by_hand(run):
  first = run.out.partition('update 3:')[0]
  rows = [row.split() for row in re.findall(r'^ +\d/4 .*', first, re.M)]
  count, loss, gradient, accumulator, value, *memory = np.array(
      [row[1:] for row in rows], float).T
  assert accumulator == approx(gradient.cumsum(), abs=2e-4)
  assert not value.any()

  def line(label):
    cells = re.search(f'^ *{label}  (.*)', first, re.M)[1]
    return np.array(cells.split(), float)

  sums = line('sum')
  assert sums == approx([count.sum(), loss.sum(), gradient.sum()], abs=3e-4)
  assert line('sum / count') == approx(sums[1:] / 16, abs=1e-4)
  assert line('whole batch')[:2] == approx(line('sum / count'))

  given, move, factor, rate = map(float, re.search(
      r'given (\S+), and moved the weight by (\S+), which is (\S+) times '
      r'that. The learning rate in this update is (\S+)\.',
      ' '.join(first.split())).groups())
  assert given == line('sum / count')[1] and factor == -rate == -0.005
  assert move == approx(factor * given, rel=1e-3)
  assert "Pass: all 824,458 gradients match the whole batch's" in first

  observed = [[row[name] / 2**20 for row in run.trace[:4]] for name in BYTES]
  assert memory == approx(np.array(observed), abs=0.006)
  assert 'equal rows are the point' in ' '.join(first.split())


def test_multisteps_shows_its_calls_and_counters(run):
  assert '4 compiled calls. The optimizer holds the sum' in run.out
  assert 'mini_step 1, 2, 3, 0; gradient_step 0, 0, 0, 1' in run.out


def test_the_closing_table_sets_the_strategies_side_by_side(run):
  assert re.search('scan, 4 x 4 +multisteps, 4 x 4 +whole batch of 16', run.out)
  line = re.search('^ *peak (.*)', run.out, re.M)[1]
  scan, multisteps, whole = map(float, line.replace('MiB', '').split())
  sizes = json.loads((run.path / 'memory.json').read_text())
  assert (multisteps, whole) == approx(
      (sizes['peak'] / 2**20, sizes['whole_batch']['peak'] / 2**20), abs=0.006)
  assert scan < multisteps


def test_memory_is_measured_for_the_printed_updates(run):
  for row in run.trace[:8]:
    assert row['bytes_after_forward'] > row['bytes_before']
    assert row['bytes_after_backward'] - row['bytes_before'] == 4 * 824_458
  assert {row['bytes_before'] for row in run.trace[8:]} == {None}
  assert run.trace[7]['difference'] < 1e-6  # The short superbatch.


def test_reference_lists_every_field(run):
  text = helpers.page('docs/reference.md')
  stored = [
      json.loads((run.path / name).read_text())
      for name in ('memory.json', 'run.json')]
  fields = {key for line in run.trace + run.metrics + stored for key in line}
  assert [field for field in fields if f'`{field}`' not in text] == []


def test_trace(run):
  assert [row['update'] for row in run.trace] == [1] * 4 + [3] * 4 + [5] * 4
  short = run.trace[4:8]
  assert [row['examples'] for row in short] == [4, 4, 0, 0]
  assert [row['applied'] for row in short] == [False, False, False, True]
  assert [row['gradient_step'] for row in short] == [2, 2, 2, 3]
  assert short[3]['loss'] is short[3]['grad_norm'] is None
  assert short[3]['accum_norm'] == short[1]['accum_norm']
  for row in short[:2]:
    layers = list(row['layer_grad_norms'].values())
    assert np.linalg.norm(layers) == approx(row['grad_norm'])
  assert short[3]['sampled_bytes'] == approx(
      short[3]['resident_bytes'], rel=0.01)


def test_metrics_score_every_example(run, tiny):
  assert [(m['epoch'], m['updates'], m['examples']) for m in run.metrics] == [
      (1, 3, 40), (2, 6, 40)]
  test = data.load(tiny)[1]
  logits = jax.jit(lambda model: model(np.float32(test.images / 255)))(
      train.load_model(run.path))
  loss = optax.softmax_cross_entropy_with_integer_labels(logits, test.labels)
  assert run.metrics[-1]['test_loss'] == approx(loss.mean().item(), rel=1e-5)
  assert run.metrics[-1]['test_accuracy'] == approx(
      np.mean(logits.argmax(1) == test.labels))


def test_tensorboard_reads_the_same_figures(run):
  pytest.importorskip('tensorboardX')
  events = helpers.events(run.path)
  assert events['test_loss'] == [
      (m['examples_seen'], approx(m['test_loss'])) for m in run.metrics]
  real = [row for row in run.trace if row['examples']]
  assert events['trace/grad_norm'] == [
      (row['examples_seen'], approx(row['grad_norm'])) for row in real]
  assert {'trace/cosine', 'layer_grad_norms/conv1'} <= set(events)


def test_memory_and_plots(run):
  sizes = json.loads((run.path / 'memory.json').read_text())
  for part in 'params', 'optimizer_state', 'accumulator':
    assert sizes[part] == approx(4 * 824_458, abs=8)
  assert sizes['traced_peak'] >= sizes['peak']
  assert sizes['peak'] > sizes['one_micro_batch']['peak']
  for name in 'curves', 'trace', 'memory':
    assert (run.path / f'{name}.png').read_bytes().startswith(b'\x89PNG')


@pytest.mark.usefixtures('small_model')
def test_flipping_the_switch_keeps_the_earlier_run(tiny, tmp_path, caplog):
  (tmp_path / 'notes.txt').write_text('mine')
  (tmp_path / 'run_1').mkdir()
  config = make_config(tiny, num_epochs=1, trace_every=0, max_updates=1)
  first = train.train_and_evaluate(config, tmp_path)
  before = helpers.snapshot(tmp_path)
  config.accumulation = 'none'
  assert gap(train.train_and_evaluate(config, tmp_path), first) < 1e-6
  assert before.pop(tmp_path / 'notes.txt') == b'mine'
  assert (tmp_path / 'notes.txt').exists()
  assert helpers.snapshot(tmp_path / 'run_2') == {
      tmp_path / 'run_2' / path.relative_to(tmp_path): body
      for path, body in before.items()}
  assert lines(tmp_path / 'trace.jsonl') == []
  assert not [r for r in caplog.records if r.levelno >= logging.WARNING]


@pytest.mark.usefixtures('small_model')
def test_nothing_compiles_after_the_first_epoch(tiny, tmp_path, monkeypatch):
  compiled, at_each_test = [], []
  evaluate = train.evaluate

  def note(event, *_, **__):
    compiled.append(event)

  def counting_evaluate(*args):
    scores = evaluate(*args)
    at_each_test.append(sum('jaxpr_to_mlir' in event for event in compiled))
    return scores

  monkeypatch.setattr(train, 'evaluate', counting_evaluate)
  jax.clear_caches()  # Earlier tests' programs would hide a late one.
  jax.monitoring.register_event_duration_secs_listener(note)
  train.train_and_evaluate(make_config(tiny, num_epochs=3), tmp_path)
  assert at_each_test[2] == at_each_test[0] > 0


@pytest.mark.slow
def test_other_options_and_a_batch_larger_than_the_data(
    tiny, tmp_path, capsys, monkeypatch):
  monkeypatch.setitem(sys.modules, 'tensorboardX', None)
  monkeypatch.setattr(sys.stdout, 'isatty', lambda: True)
  config = make_config(
      tiny, model='mlp', norm='batch', optimizer='adamw', learning_rate=1e-3,
      dropout_rate=0.1, accumulation='loop', batch_size=64, num_epochs=3)
  model = train.train_and_evaluate(config, tmp_path)
  out, metrics = capsys.readouterr().out, lines(tmp_path / 'metrics.jsonl')
  layers = 'model.norm0.batch, model.norm1.batch'
  assert f'BatchNorm ({layers}) takes' in ' '.join(out.split())
  assert out.count('writes no TensorBoard events') == 1
  assert '\r' in out  # The progress bar.
  assert [m['examples'] for m in metrics] == [40] * 3
  assert metrics[-1]['train_loss'] < metrics[0]['train_loss']
  images = np.float32(data.load(tiny)[1].images / 255)
  assert gap(model(images)[:2], model(images[:2])) < 1e-4  # Eval mode.
  assert gap(train.load_model(tmp_path), model) == 0


@pytest.mark.usefixtures('small_model')
def test_divergence_stops_the_run_and_is_not_saved(tiny, tmp_path):
  config = make_config(tiny, learning_rate=1e30, trace_every=0)
  with pytest.raises(DivergedError, match=r'update 2\b.*lower learning rate'):
    train.train_and_evaluate(config, tmp_path)
  assert not list(tmp_path.glob('checkpoints/*'))


@pytest.mark.usefixtures('small_model')
def test_no_updates_and_missing_figures(tiny, tmp_path, capsys, monkeypatch):
  monkeypatch.setattr(jax.stages.Compiled, 'memory_analysis', lambda _: None)
  model = train.train_and_evaluate(make_config(tiny, max_updates=0), tmp_path)
  assert not model.dense2.bias[...].any()
  assert re.search(r'peak( +unavailable){3}', capsys.readouterr().out)
  assert json.loads((tmp_path / 'memory.json').read_text())['peak'] is None


@pytest.mark.parametrize('name', helpers.SPLITTING)
@pytest.mark.usefixtures('small_model')
def test_watching_leaves_the_weights_alone(tiny, tmp_path, name):
  traced, untraced = (
      train.train_and_evaluate(make_config(
          tiny, accumulation=name, batch_size=12, num_epochs=1, trace_every=n),
          tmp_path)
      for n in (1, 0))
  assert gap(traced, untraced) == 0


@pytest.mark.parametrize('sign, skipped', [
    ('<12x784', 'the whole batch'), ('forward_pass', 'observing the memory')])
@pytest.mark.usefixtures('small_model')
def test_watching_skips_what_runs_out_of_memory_and_lets_a_bug_show(
    tiny, tmp_path, capsys, monkeypatch, sign, skipped):
  def compile_(lowered, *args, real=jax.stages.Lowered.compile):
    if sign in lowered.as_text():
      raise jax.errors.JaxRuntimeError(message)
    return real(lowered, *args)

  monkeypatch.setattr(jax.stages.Lowered, 'compile', compile_)
  config = make_config(tiny, num_epochs=1, batch_size=12)
  message = 'RESOURCE_EXHAUSTED: Out of memory'
  train.train_and_evaluate(config, tmp_path)
  assert f'Skipped {skipped}: RESOURCE' in capsys.readouterr().out
  assert len(lines(tmp_path / 'metrics.jsonl')) == 1

  message = 'INTERNAL: a bug'
  with pytest.raises(jax.errors.JaxRuntimeError, match='a bug'):
    train.train_and_evaluate(config, tmp_path)


@pytest.mark.usefixtures('small_model')
def test_tracing_is_skipped_if_only_training_fits(
    tiny, tmp_path, capsys, monkeypatch):
  config = make_config(tiny, max_updates=1)
  train.train_and_evaluate(config, tmp_path)
  sizes = json.loads((tmp_path / 'memory.json').read_text())
  assert sizes['traced_peak'] > sizes['peak']
  monkeypatch.setattr(memory, 'device_stat', {'bytes_limit': sizes['peak']}.get)
  train.train_and_evaluate(config, tmp_path)
  assert 'Skipped tracing: it needs' in capsys.readouterr().out


@pytest.mark.parametrize('name, words', [
    ('scan', '1 compiled call. The sum stays inside it'),
    ('loop', '6 compiled calls. Python holds the sum')])
@pytest.mark.usefixtures('small_model')
def test_the_run_says_who_holds_the_sum(tiny, tmp_path, capsys, name, words):
  config = make_config(tiny, accumulation=name, max_updates=0, trace_every=0)
  train.train_and_evaluate(config, tmp_path)
  assert words in capsys.readouterr().out


@pytest.mark.usefixtures('small_model')
def test_the_first_updates_time_counts_and_its_compiling_does_not(
    tiny, tmp_path, monkeypatch):
  now = [time.time()]

  def update(*args, real=train.scan_update):
    if not isinstance(jax.tree.leaves(args[0])[0], jax.core.Tracer):
      for start, end in (1, 2), (0, 50):  # A span, and one around it.
        jax.monitoring.record_event_time_span(
            '/jax/core/compile/any', now[0] + start, now[0] + end)
      now[0] += 50 + 8
    return real(*args)

  monkeypatch.setattr(train, 'scan_update', update)
  ticks = itertools.count()  # Orbax divides by how long a save took.
  monkeypatch.setattr(time, 'time', lambda: now[0] + 1e-6 * next(ticks))
  config = make_config(tiny, batch_size=40, num_epochs=1, trace_every=0)
  train.train_and_evaluate(config, tmp_path)
  [epoch] = lines(tmp_path / 'metrics.jsonl')
  assert epoch['examples_per_second'] == approx(40 / 8, rel=0.01)


@pytest.mark.parametrize('rate, collapses', [
    (1e-7, False), (0.05, False), (3.0, True)])
@pytest.mark.usefixtures('small_model')
def test_a_collapse_is_named_and_slow_learning_is_not(
    tmp_path, capsys, rate, collapses):
  train.train_and_evaluate(make_config(
      'sample', learning_rate=rate, batch_size=32, num_epochs=1, trace_every=0),
      tmp_path)
  out = ' '.join(capsys.readouterr().out.split())
  assert collapses == bool(re.search(
      'collapsed.*Accumulation is not the cause.*Lower learning_rate', out))
