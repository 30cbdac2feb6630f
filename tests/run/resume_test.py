"""Stopping and resuming. Real kills are in slow/process_test.py."""

import errno
import json
import os
import shutil
import signal

import jax
import numpy as np
import optax
import pytest

from gradaccum.errors import DivergedError
from gradaccum.errors import InputError
from gradaccum.mnist import data
from gradaccum.run import checkpoints
from gradaccum.run import interrupts
from gradaccum.run import logs
from gradaccum.run import workdir
import helpers
from helpers import gap
from helpers import make_config
import train


@pytest.fixture(scope='module')
def stopped(tiny, tmp_path_factory):
  path = tmp_path_factory.mktemp('stopped')
  train.train_and_evaluate(make_config(tiny, max_updates=4, resume=True), path)
  return path


@pytest.fixture(scope='module')
def unbroken(tiny, tmp_path_factory):
  path = tmp_path_factory.mktemp('unbroken')
  return path, train.train_and_evaluate(make_config(tiny), path)


@pytest.fixture
def copy(stopped, tmp_path):
  return shutil.copytree(stopped, tmp_path / 'run')


def test_resuming_equals_an_unbroken_run(tiny, copy, unbroken, monkeypatch):
  with (copy / 'trace.jsonl').open('a') as log:
    log.write('{"update": 5, "micro_step": 1}\n{"update": 5, "mi')
  config = make_config(tiny, resume=True)

  def interrupted(*args, batches=data.rest_of_epoch):
    for superbatch in batches(*args):
      yield superbatch
      signal.raise_signal(signal.SIGINT)  # Ctrl-C, as update 5 ends.

  with monkeypatch.context() as patch:
    patch.setattr(data, 'rest_of_epoch', interrupted)
    with pytest.raises(KeyboardInterrupt):
      train.train_and_evaluate(config, copy)
  assert checkpoints.latest(copy / 'checkpoints') == 5
  assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

  for _ in range(2):  # The second time there is nothing left to do.
    assert gap(train.train_and_evaluate(config, copy), unbroken[1]) == 0
    assert helpers.repeatable_logs(copy) == helpers.repeatable_logs(unbroken[0])
  assert sorted(p.name for p in copy.glob('checkpoints/*')) == ['5', '6']
  if list(copy.glob('events.*')):  # Only with tensorboardX.
    for tag in 'test_loss', 'trace/loss':
      assert helpers.events(copy)[tag] == helpers.events(unbroken[0])[tag]


def test_an_ignored_signal_stops_nothing():
  signal.signal(signal.SIGINT, signal.SIG_IGN)
  with interrupts.deferred() as interrupted:
    signal.raise_signal(signal.SIGINT)
    assert not interrupted()


def test_resuming_under_another_strategy_k_and_path(tiny, copy, unbroken):
  moved = shutil.copy(tiny, copy.parent)
  config = make_config(
      moved, resume=True, accumulation='multisteps', accum_steps=2,
      trace_every=0)
  assert gap(train.train_and_evaluate(config, copy), unbroken[1]) < 1e-6


def refused(config, path, message):
  before = helpers.snapshot(path)
  with pytest.raises(InputError, match=message):
    train.train_and_evaluate(config, path)
  assert helpers.snapshot(path) == before


@pytest.mark.parametrize('changes, message', [
    ({'batch_size': 32, 'seed': 1}, r'batch_size \(was 16, now 32\), seed'),
    ({'num_epochs': 3}, 'num_epochs'),
    ({'dataset': 'sample'}, 'dataset')])
def test_changes_to_the_result_are_refused(tiny, copy, changes, message):
  config = make_config(**{'dataset': tiny, **changes}, resume=True)
  refused(config, copy, message)


def test_under_batchnorm_k_may_not_change(tiny, copy):
  old = make_config(tiny, norm='batch')
  (copy / 'config.json').write_text(old.to_json())
  new = make_config(tiny, norm='batch', accum_steps=2, resume=True)
  refused(new, copy, 'with accum_steps')


@pytest.mark.parametrize('damage', ['cut', 'flip', 'empty'])
def test_damaged_checkpoint(tiny, copy, damage):
  folder = copy / 'checkpoints' / '4'
  largest = max(folder.rglob('*'), key=lambda path: path.stat().st_size)
  body = bytearray(largest.read_bytes())
  body[len(body) // 2] ^= 1
  largest.write_bytes(body[:100] if damage == 'cut' else body)
  if damage == 'empty':
    shutil.rmtree(folder / 'default')
  refused(make_config(tiny, resume=True), copy, r'checkpoints.4 is damaged')
  shutil.rmtree(folder)  # The remedy that the message gives.
  assert train.load_model(copy).dense2.bias[...].any()


@pytest.mark.parametrize('text, message', [
    ('{"format_version": 2}', 'format version 2'), ('{"form', 'damaged')])
def test_unreadable_workdir(tiny, copy, text, message):
  (copy / 'run.json').write_text(text)
  refused(make_config(tiny, resume=True), copy, message)


def test_two_runs_cannot_share_a_workdir(tiny, copy):
  with workdir.lock(copy):
    refused(make_config(tiny), copy, 'Another run')


@pytest.mark.parametrize('code', [errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS])
@pytest.mark.usefixtures('small_model')
def test_a_mount_without_locks_trains_and_warns_once(
    tiny, tmp_path, capsys, monkeypatch, code):
  def refuse(*_):
    raise OSError(code, os.strerror(code))

  monkeypatch.setattr(pytest.importorskip('fcntl'), 'flock', refuse)
  config = make_config(tiny, max_updates=1, trace_every=0)
  train.train_and_evaluate(config, tmp_path)
  assert capsys.readouterr().out.count('keeps a second run out') == 1
  assert checkpoints.latest(tmp_path / 'checkpoints') == 1


def test_format_version_1(stopped):
  """Users have stored these names. To change them, add a migration."""
  assert json.loads((stopped / 'run.json').read_text())['format_version'] == 1
  assert set(checkpoints.load(stopped / 'checkpoints')) == {
      'updates', *(f'opt_state.{i}' for i in range(9)),
      *(f'epoch.{x}' for x in ('loss', 'correct', 'examples', 'seconds')),
      *(f'params.{layer}.{x}' for x in ('bias', 'kernel')
        for layer in ('conv1', 'conv2', 'dense1', 'dense2'))}


def test_another_model_is_refused(tiny, copy, small_model):
  refused(make_config(tiny, resume=True), copy, 'another model or optimizer')


def first_state(model, tx):
  return helpers.Steps('scan', helpers.linear_loss, tx, 1, model).state


@pytest.mark.parametrize('name', [
    'lr[0.1]/run', 'a*b? #%20', 'gs:', 'a.__lock', 'x.orbax-checkpoint-tmp'])
def test_any_folder_name_saves_and_loads(tmp_path, name):
  folder = tmp_path / name / 'checkpoints'
  folder.parent.mkdir(parents=True)
  state = first_state(helpers.Weight(3.0), optax.sgd(1.0))
  for updates in 1, 2, 3:
    checkpoints.save(
        folder, state._replace(updates=np.array(updates)), {'a/b': [1, 2]})
  assert sorted(path.name for path in folder.iterdir()) == ['2', '3']
  arrays = checkpoints.load(folder)
  assert arrays['params.w'] == 3
  assert checkpoints.epoch_sums(arrays) == {'a/b': [1, 2]}


@pytest.mark.parametrize('where', ['before a save', 'in a save', 'in a log'])
def test_a_full_disk_is_named_with_the_safe_checkpoint(
    tiny, copy, where, monkeypatch):
  def fail(*_, **__):
    if where == 'in a log':
      raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    raise ValueError('RESOURCE_EXHAUSTED: [OS error: No space left on device]')

  full = shutil.disk_usage(copy)._replace(free=1000)
  monkeypatch.setattr(*{
      'before a save': (shutil, 'disk_usage', lambda _: full),
      'in a save': (checkpoints, 'save', fail),
      'in a log': (logs.Logs, 'append', fail)}[where])
  with pytest.raises(InputError, match=r'disk is full.*checkpoints.4 is safe'):
    train.train_and_evaluate(make_config(tiny, resume=True), copy)
  assert checkpoints.load(copy / 'checkpoints')['updates'] == 4


def test_non_finite_state_is_never_saved(tiny, tmp_path):
  overflowing = optax.GradientTransformation(
      lambda _: jax.numpy.zeros(()), lambda x, state, _: (x, state + np.inf))
  fork = helpers.fork(create_model=helpers.small_model, create_optimizer=(
      lambda *_: (overflowing, optax.constant_schedule(1.0))))
  with pytest.raises(DivergedError, match='weights or state'):
    fork.train_and_evaluate(
        make_config(tiny, max_updates=1, trace_every=0), tmp_path)
  with pytest.raises(InputError, match='no checkpoint'):
    train.load_model(tmp_path)


def test_a_limit_on_the_size_of_files_is_named_before_orbax_meets_it(
    tiny, copy, capfd):
  resource = pytest.importorskip('resource')
  before = resource.getrlimit(resource.RLIMIT_FSIZE)
  config = make_config(tiny, resume=True, max_updates=5, trace_every=0)
  resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, before[1]))
  try:
    with pytest.raises(InputError, match=r'too large.*checkpoints.4 is safe'):
      train.train_and_evaluate(config, copy)
  finally:
    resource.setrlimit(resource.RLIMIT_FSIZE, before)
  assert capfd.readouterr().err == ''


def test_resuming_keeps_whatever_the_user_did_to_a_log(tiny, copy, unbroken):
  [epoch] = helpers.lines(copy / 'metrics.jsonl')
  edited = b'\r\n'.join([
      '\ufeff# tried a lower rate'.encode(), b'{"note": "mine", "updates": 99}',
      json.dumps(epoch | {'tag': 'good'}, indent=2).encode(), b'', b'[1, 2]',
      b'caf\xe9', b'no end of line'])
  (copy / 'metrics.jsonl').write_bytes(edited)
  later = '{"update": 5, "micro_step": 1, "remark": "mine too"}\n'
  with (copy / 'trace.jsonl').open('a') as log:
    log.write(f'{{"update": 1, "remark": 7}}\n{later}')

  train.train_and_evaluate(make_config(tiny, resume=True), copy)
  assert (copy / 'metrics.jsonl').read_bytes().startswith(edited + b'\n')
  assert [x['test_loss'] for x in logs.read(copy, 'metrics')] == [
      x['test_loss'] for x in logs.read(unbroken[0], 'metrics')]
  assert {'update': 1, 'remark': 7} in helpers.lines(copy / 'trace.jsonl')
  assert (copy / 'rewound.txt').read_text() == later
