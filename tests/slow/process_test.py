"""Real processes: signals, kills, a full disk, and two hosts on loopback."""

import os
import random
import signal
import socket
import subprocess
import sys
import time

import pytest

import helpers
from helpers import gap
from helpers import make_config
from helpers import newest
import input_pipeline
import train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures('tiny_sample')]
# main.py, with a model that compiles quickly, and saving slow enough to kill.
MAIN = """
import pathlib, runpy, sys, time
sys.path.insert(0, "tests")
import helpers, input_pipeline, train
from support import files

def slowly(*args, write=files.write):
  time.sleep(0.01)
  write(*args)

files.write, train.create_model = slowly, helpers.small_model
input_pipeline.SAMPLE = pathlib.Path(sys.argv.pop(1))
runpy.run_path("main.py", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def _small(small_model, monkeypatch):
  monkeypatch.setenv('XLA_FLAGS', helpers.HURRY)


def launch(config, path, *flags, **env):
  return subprocess.Popen(
    [
      sys.executable,
      '-c',
      MAIN,
      input_pipeline.SAMPLE,
      f'--workdir={path}',
      *helpers.flags(config),
      *flags,
    ],
    cwd=helpers.ROOT,
    env=os.environ | env,
    text=True,
    stdout=subprocess.PIPE,
    stderr=subprocess.PIPE,
  )


def wait_for(process, condition):
  while not condition():
    assert process.poll() is None, process.communicate()
    time.sleep(0.001)


def test_any_stop_ends_with_the_weights_of_an_unbroken_run(tmp_path):
  config = make_config(num_epochs=30, dropout_rate=0.2, resume=True)
  assert finish([launch(config, tmp_path / 'unbroken')])[0][1:] == ('', 0)
  path, rng, torn = tmp_path / 'broken', random.Random(0), 0
  trace = path / 'trace.jsonl'

  def saving():
    return list(path.glob('checkpoints/*tmp*'))

  with launch(config, path) as process:  # Before the first checkpoint.
    wait_for(process, lambda: trace.exists() and trace.stat().st_size)
    process.kill()
  for number in signal.SIGINT, signal.SIGTERM, *[signal.SIGKILL] * 4:
    start = newest(path)
    with launch(config, path) as process:
      wait_for(process, lambda start=start: newest(path) > start)
      if number == signal.SIGKILL and torn < 2:
        wait_for(process, saving)
      time.sleep(rng.uniform(0, 0.02 if torn < 2 else 0.4))
      process.send_signal(number)
      out, err = process.communicate()
    assert process.returncode in (-number, 128 + number)
    torn += bool(saving())
    if number != signal.SIGKILL:
      assert f'Saved update {newest(path)} ' in out
      assert err == ''
  assert torn >= 2

  assert finish([launch(config, path)])[0][1:] == ('', 0)
  assert gap(*map(train.load_model, (path, tmp_path / 'unbroken'))) == 0
  assert helpers.repeatable_logs(path) == helpers.repeatable_logs(
    tmp_path / 'unbroken'
  )
  assert (
    helpers.events(path)['trace/loss']
    == helpers.events(tmp_path / 'unbroken')['trace/loss']
  )


def test_ctrl_c_saves_although_it_ends_the_pipes_reader(tmp_path):
  with launch(make_config(num_epochs=1000), tmp_path) as process:
    wait_for(process, lambda: newest(tmp_path))
    process.stdout.close()
    process.send_signal(signal.SIGINT)
    assert process.stderr.read() == ''
  assert process.returncode in (-signal.SIGINT, 128 + signal.SIGINT)
  last = helpers.lines(tmp_path / 'trace.jsonl')[-1]
  assert newest(tmp_path) >= last['update']


@pytest.fixture
def small_disk(tmp_path):
  (path := tmp_path / 'disk').mkdir()
  if subprocess.run(
    ['mount', '-t', 'tmpfs', '-o', 'size=8m', 'tmpfs', path],
    capture_output=True,
  ).returncode:
    pytest.skip('needs the right to mount a tmpfs')
  yield path
  subprocess.run(['umount', path], check=True)


def test_a_disk_that_is_full_for_a_moment_hangs_nothing(small_disk):
  config = make_config('sample', num_epochs=1000, trace_every=1, resume=True)
  path, filler = small_disk / 'run', small_disk / 'filler'
  with launch(config, path) as process:
    wait_for(process, lambda: newest(path))
    subprocess.run(['cp', '/dev/zero', filler], capture_output=True)
    [(_, err, code)] = finish([process])
  filler.unlink()
  assert code == 1
  assert 'No space left' in err
  assert 'Traceback' not in err

  start = newest(path)
  with launch(config, path) as process:
    wait_for(process, lambda: newest(path) > start)
    process.terminate()
    [(out, err, _)] = finish([process])
  assert f'Saved update {newest(path)} ' in out
  assert err == ''
  steps = [row['update'] for row in helpers.lines(path / 'trace.jsonl')]
  assert steps == sorted([*range(1, newest(path) + 1)] * 4)


def two_hosts(config, path):
  with socket.socket() as probe:
    probe.bind(('127.0.0.1', 0))
    port = probe.getsockname()[1]
  return [
    launch(
      config,
      path / f'host{i}',
      '--num_processes=2',
      f'--process_id={i}',
      f'--coordinator_address=127.0.0.1:{port}',
    )
    for i in range(2)
  ]


def finish(processes):
  try:
    return [(*p.communicate(timeout=300), p.returncode) for p in processes]
  finally:
    for process in processes:
      process.kill()


def test_one_device_then_four_then_two_hosts_equal_one(tmp_path):
  config = make_config(dropout_rate=0.2, learning_rate=0.01, resume=True)
  one = train.train_and_evaluate(config, tmp_path / 'one')
  path = tmp_path / 'host0'
  config.max_updates = 1
  train.train_and_evaluate(config, path)
  config.max_updates = 2
  [(out, err, code)] = finish([launch(config, path, JAX_NUM_CPU_DEVICES='4')])
  assert (code, err) == (0, '')
  assert 'on 4 x cpu' in out

  config.max_updates = -1
  hosts = two_hosts(config, tmp_path)
  (out, err, code), (silent, _, other_code) = finish(hosts)
  assert (code, other_code) == (0, 0), err
  assert 'on 2 x cpu' in out
  assert 'Updates so far: 2' in out
  assert 'epoch' not in silent
  assert not (tmp_path / 'host1').exists()
  assert gap(train.load_model(path), one) < 1e-6
  for ours, theirs in zip(
    *(helpers.lines(p / 'metrics.jsonl') for p in (path, tmp_path / 'one')),
    strict=True,
  ):
    for key in 'train_loss', 'test_loss', 'examples':
      assert ours[key] == pytest.approx(theirs[key], rel=1e-5)

  config.seed = 1  # The first host refuses; the second must not wait for it.
  (_, err, code), (_, _, other_code) = finish(two_hosts(config, tmp_path))
  assert (code, other_code) == (1, 1)
  assert 'Cannot resume' in err


def test_a_signal_to_one_host_stops_both(tmp_path):
  hosts = two_hosts(make_config(num_epochs=1000), tmp_path)
  wait_for(hosts[0], lambda: newest(tmp_path / 'host0'))
  hosts[1].terminate()
  saved = next(line for line in hosts[0].stdout if line.startswith('Saved'))
  hosts[0].kill()  # It would wait a while for the other to take its leave.
  finish(hosts)
  assert saved.startswith(f'Saved update {newest(tmp_path / "host0")} ')


def test_a_write_that_fails_inside_orbax_gives_a_short_message(tmp_path):
  config = make_config(max_updates=1, trace_every=0)
  command = [
    sys.executable,
    '-c',
    MAIN,
    input_pipeline.SAMPLE,
    f'--workdir={tmp_path}',
    *helpers.flags(config),
  ]
  limited = ['bash', '-c', 'ulimit -f 20; exec "$@"', 'bash', *command]
  env = os.environ | {'JAX_ENABLE_COMPILATION_CACHE': 'false'}
  result = subprocess.run(
    limited, cwd=helpers.ROOT, env=env, capture_output=True, text=True
  )
  assert result.stderr.startswith('Error: Cannot write a checkpoint')
  assert 'File too large' in result.stderr
  assert 'Traceback' not in result.stderr


SAVE_MANY_ARRAYS = """
import pathlib, resource, sys
import numpy as np
import orbax.checkpoint
from support import checkpoints, InputError

random = np.random.default_rng(0)
arrays = {f'array{i}': random.random(20_000) for i in range(30)}
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
for _ in range(30):
  try:
    checkpoints.save(pathlib.Path(sys.argv[1]), 1, arrays)
  except InputError:
    print('refused')
"""


def test_writes_that_outlive_a_failure_print_nothing(tmp_path):
  """They race with the error, so there are many, and many tries."""
  result = helpers.python(
    '-c', SAVE_MANY_ARRAYS, tmp_path, TMPDIR=str(tmp_path)
  )
  assert result.stdout.split() == ['refused'] * 30
  assert result.stderr == ''
