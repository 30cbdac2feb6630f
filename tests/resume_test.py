"""Stopping and resuming. Real kills and disks are in slow/process_test.py."""

import errno
import json
import os
import pathlib
import shutil
import signal
import sys
import tempfile

import jax
import numpy as np
import optax
import pytest

import helpers
from helpers import gap
from helpers import make_config
import input_pipeline
from support import (
  checkpoints,
  console,
  guards,
  InputError,
  logs,
  workdirs,
)
import train

pytestmark = pytest.mark.usefixtures('tiny_sample')


@pytest.fixture(scope='module', autouse=True)
def _small_model():
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(train, 'create_model', helpers.small_model)
    yield


@pytest.fixture(scope='module')
def stopped(tmp_path_factory):
  path = tmp_path_factory.mktemp('stopped')
  train.train_and_evaluate(make_config(max_updates=4, resume=True), path)
  return path


@pytest.fixture(scope='module')
def unbroken(tmp_path_factory):
  path = tmp_path_factory.mktemp('unbroken')
  return path, train.train_and_evaluate(make_config(), path)


@pytest.fixture
def copy(stopped, tmp_path):
  return shutil.copytree(stopped, tmp_path / 'run')


def resume(path, **overrides):
  return train.train_and_evaluate(make_config(resume=True, **overrides), path)


def test_resuming_equals_an_unbroken_run(copy, unbroken, monkeypatch):
  with (copy / 'trace.jsonl').open('a') as log:
    log.write('{"update": 5, "examples_seen": 60}\n{"update": 5, "mi')

  def interrupted(*args, check=guards.check_update):
    signal.raise_signal(signal.SIGINT)  # Ctrl-C, as update 5 ends.
    check(*args)

  with monkeypatch.context() as patch:
    patch.setattr(guards, 'check_update', interrupted)
    with pytest.raises(KeyboardInterrupt):
      resume(copy)
  assert helpers.newest(copy) == 5
  assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

  for _ in range(2):  # The second time there is nothing left to do.
    assert gap(resume(copy), unbroken[1]) == 0
    assert helpers.repeatable_logs(copy) == helpers.repeatable_logs(unbroken[0])
  assert sorted(os.listdir(copy / 'checkpoints')) == ['5', '6']
  if list(copy.glob('events.*')):  # Only with tensorboardX.
    for tag in 'test_loss', 'trace/loss':
      assert helpers.events(copy)[tag] == helpers.events(unbroken[0])[tag]


def test_an_ignored_signal_stops_nothing(copy, monkeypatch):
  signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a background job.
  monkeypatch.setattr(
    guards, 'check_update', lambda *_: signal.raise_signal(signal.SIGINT)
  )
  resume(copy)
  assert helpers.newest(copy) == 6


def test_resuming_under_another_strategy_and_k(copy, unbroken):
  model = resume(copy, accumulation='multisteps', accum_steps=2)
  assert gap(model, unbroken[1]) < 1e-6
  assert helpers.lines(copy / 'trace.jsonl')[-1]['gradient_step'] == 5


def refused(path, message, **overrides):
  before = helpers.snapshot(path)
  with pytest.raises(InputError, match=message):
    resume(path, **overrides)
  assert helpers.snapshot(path) == before


def test_changes_to_the_result_are_refused(copy, monkeypatch):
  refused(copy, r'batch_size \(was 16, now 32\), seed', batch_size=32, seed=1)
  refused(copy, 'num_epochs.*schedule=constant', num_epochs=3)
  (copy / 'config.json').write_text(make_config(norm='batch').to_json())
  refused(copy, 'with accum_steps', norm='batch', accum_steps=2)
  refused(copy, 'another model', norm='batch')
  monkeypatch.setattr(
    input_pipeline, 'SAMPLE', helpers.ROOT / 'support' / 'sample.npz'
  )
  refused(copy, 'this dataset', norm='batch')


@pytest.mark.parametrize('damage', ['cut', 'flip', 'empty'])
def test_damaged_checkpoint(copy, damage):
  folder = copy / 'checkpoints' / '4'
  largest = max(folder.rglob('*'), key=lambda path: path.stat().st_size)
  body = bytearray(largest.read_bytes())
  body[len(body) // 2] ^= 1
  largest.write_bytes(body[:100] if damage == 'cut' else body)
  if damage == 'empty':
    shutil.rmtree(folder / 'default')
  refused(copy, r'checkpoints.4 is damaged')
  shutil.rmtree(folder)  # The remedy that the message gives.
  assert train.load_model(copy).dense2.bias[...].any()


def test_damage_to_any_file_is_harmless_or_named(copy):
  folder, rng = copy / 'checkpoints' / '4', np.random.default_rng(0)
  intact, named = checkpoints.load(folder), 0
  for path, body in sorted(helpers.snapshot(folder).items()):
    for at in rng.integers(len(body), size=1) if body else []:
      flipped = body[:at] + bytes([body[at] ^ 1]) + body[at + 1 :]
      for damaged in flipped, body[:at]:
        path.write_bytes(damaged)
        try:
          assert gap(checkpoints.load(folder), intact) == 0
        except InputError as error:
          assert 'is damaged' in str(error)
          named += 1
    path.write_bytes(body)
  assert named >= 4


@pytest.mark.parametrize(
  'name, text, message',
  [
    ('run.json', '{"format_version": 2}', 'format version 2'),
    ('run.json', '{"format_version": 1}', "lacks 'data_checksum'"),
    ('run.json', '{"form', 'run.json is unreadable'),
    ('run.json', '7', 'run.json is unreadable'),
    ('config.json', '[]', 'config.json is unreadable'),
    ('config.json', 'null', 'config.json is unreadable'),
  ],
)
def test_unreadable_workdir(copy, name, text, message):
  (copy / name).write_text(text)
  refused(copy, message)


def test_two_runs_cannot_share_a_workdir(copy):
  with workdirs.use(copy):
    refused(copy, 'Another run')


@pytest.mark.parametrize('code', [errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS])
def test_a_mount_without_locks_warns(tmp_path, capsys, monkeypatch, code):
  def refuse(*_):
    raise OSError(code, os.strerror(code))

  monkeypatch.setattr(pytest.importorskip('fcntl'), 'flock', refuse)
  with workdirs.use(tmp_path / 'new') as path:
    assert path.is_dir()
  assert 'keeps a second run out' in capsys.readouterr().out


def test_format_version_1(stopped):
  """Users have stored these names. To change them, add a migration."""
  assert json.loads((stopped / 'run.json').read_text())['format_version'] == 1
  assert set(checkpoints.load(stopped / 'checkpoints' / '4')) == {
    'updates',
    *(f'opt_state.{i}' for i in range(7)),
    *(f'epoch.{x}' for x in ('loss', 'correct', 'examples', 'metrics.count')),
    *(f'params.dense{i}.{x}' for x in ('bias', 'kernel') for i in range(3)),
  }


@pytest.fixture
def no_links(monkeypatch):
  """As on Windows, and on mounts that have no links and no permissions."""

  def refuse(*_, **__):
    raise OSError(errno.EPERM, 'A required privilege is not held')

  for name in 'symlink', 'link', 'chmod':
    monkeypatch.setattr(os, name, refuse)


@pytest.mark.parametrize(
  'name',
  ['lr[0.1]/run', 'a*b? #%20', 'gs:', 'a.__lock', 'x.orbax-checkpoint-tmp'],
)
def test_any_folder_name_saves_and_loads(tmp_path, name, no_links):
  for updates in 1, 2, 3:
    arrays = {'updates': np.array(updates), 'epoch.a/b': np.arange(2.0)}
    checkpoints.save(tmp_path / name, updates, arrays)
  old, new = checkpoints.finished(tmp_path / name)
  assert (old.name, new.name) == ('2', '3')
  assert gap(checkpoints.load(new), arrays) == 0


def test_a_run_resumes_without_links_and_with_brackets_everywhere(
  copy, tmp_path, unbroken, no_links, monkeypatch
):
  (scratch := tmp_path / 'user[1]').mkdir()
  monkeypatch.setattr(tempfile, 'tempdir', str(scratch))
  resume(path := copy.rename(tmp_path / 'lr[0.1]'))
  assert gap(train.load_model(path), unbroken[1]) == 0
  assert not list(scratch.iterdir())


@pytest.mark.parametrize('file', ['manifest.ocdbt', 'trace.jsonl'])
def test_a_full_disk_is_named_and_costs_no_checkpoint(
  copy, unbroken, file, monkeypatch
):
  def fail(path, mode='r', *args, open_file=pathlib.Path.open, **kwargs):
    if file in path.name and copy in path.parents and mode in ('wb', 'ab'):
      raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return open_file(path, mode, *args, **kwargs)

  with monkeypatch.context() as patch:
    patch.setattr(pathlib.Path, 'open', fail)
    with pytest.raises(InputError, match='(?s)No space left.*resume=True'):
      resume(copy)
  assert helpers.newest(copy) == 4
  assert gap(resume(copy), unbroken[1]) == 0
  assert helpers.repeatable_logs(copy) == helpers.repeatable_logs(unbroken[0])
  assert sorted(os.listdir(copy / 'checkpoints')) == ['4', '6']


def test_non_finite_state_is_never_saved(tmp_path):
  overflowing = optax.GradientTransformation(
    lambda _: [jax.numpy.zeros(())], lambda x, s, _: (x, [s[0] + np.inf])
  )
  fork = helpers.fork(
    create_model=helpers.small_model,
    create_optimizer=(lambda *_: (overflowing, optax.constant_schedule(1.0))),
  )
  with pytest.raises(FloatingPointError, match='opt_state.0 is not finite'):
    fork.train_and_evaluate(make_config(max_updates=1, trace_every=0), tmp_path)
  with pytest.raises(InputError, match='no checkpoint'):
    train.load_model(tmp_path)


def test_resuming_keeps_whatever_the_user_did_to_a_log(copy, unbroken):
  [epoch] = helpers.lines(copy / 'metrics.jsonl')
  edited = b'\r\n'.join(
    [
      '\ufeff# tried a lower rate'.encode(),
      b'{"note": "mine", "updates": 99}',
      json.dumps(epoch | {'tag': 'good'}).encode(),
      b'',
      b'[1, 2]',
      json.dumps({'spread': 1}, indent=2).encode(),
      b'caf\xe9',
      b'no line end',
    ]
  )
  (copy / 'metrics.jsonl').write_bytes(edited)
  later = '{"update": 5, "examples_seen": 60, "remark": "mine too"}\n'
  with (copy / 'trace.jsonl').open('a') as log:
    log.write(f'{{"update": 1, "remark": 7}}\n{later}')

  resume(copy)
  assert (copy / 'metrics.jsonl').read_bytes().startswith(edited + b'\n')
  ours, theirs = (
    [line['test_loss'] for line in logs.read(path, logs.METRICS)]
    for path in (copy, unbroken[0])
  )
  assert ours == theirs
  assert {'update': 1, 'remark': 7} in helpers.lines(copy / 'trace.jsonl')
  assert (copy / 'rewound.txt').read_text() == later


def test_a_closed_pipe_does_not_stop_a_run(monkeypatch):
  reader, writer = os.pipe()
  os.close(reader)
  with open(writer, 'w') as out, monkeypatch.context() as patch:
    patch.setattr(sys, 'stdout', out)
    console.say('lost')
    assert os.path.samestat(os.fstat(writer), os.stat(os.devnull))


def test_a_constant_schedule_may_be_given_more_epochs(tmp_path):
  resume(tmp_path, schedule='constant', num_epochs=1, trace_every=0)
  resume(
    tmp_path,
    schedule='constant',
    num_epochs=10**11,
    max_updates=4,
    trace_every=0,
  )
  assert helpers.newest(tmp_path) == 4


def test_a_change_deep_in_a_long_list_is_refused(tmp_path):
  class_weights = [1.0] * 2000
  resume(tmp_path, class_weights=class_weights, max_updates=0)
  class_weights[499] = 2.0
  refused(tmp_path, 'with class_weights', class_weights=class_weights)


def test_a_full_temporary_folder_is_named_and_is_not_lack_of_memory(
  tmp_path, monkeypatch
):
  def fail(*_, **__):
    raise ValueError('RESOURCE_EXHAUSTED: No space left on device [source 1]')

  checkpoints.save(tmp_path, 1, {'x': np.ones(2)})  # It imports Orbax.
  monkeypatch.setattr('orbax.checkpoint.CheckpointManager.save', fail)
  with pytest.raises(
    InputError, match='(?s)temporary folder.*No space.*TMPDIR'
  ):
    checkpoints.save(tmp_path, 2, {'x': np.ones(2)})
  assert helpers.newest(tmp_path) == 1
