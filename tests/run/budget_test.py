"""`memory_limit_mb`, and batches that the host can't hold."""

import json
import re

import pytest

from gradaccum.errors import InputError
from gradaccum.measure import memory
from gradaccum.mnist import data
import helpers
from helpers import lines
from helpers import make_config
import train


@pytest.mark.slow
def test_limit_picks_the_smallest_k_that_fits(tiny, tmp_path, capsys):
  config = make_config(
      tiny, batch_size=64, accum_steps=7, trace_every=0, max_updates=0)
  tx, _ = train.create_optimizer(config, 1)
  model = helpers.create_model(config)
  steps = helpers.Steps('scan', train.loss_fn, tx, 2, model)
  peak = steps.size(data.blank_batch(64)).peak
  config.memory_limit_mb = peak / 2**20
  train.train_and_evaluate(config, tmp_path)
  assert 'chose accum_steps=2' in capsys.readouterr().out
  assert json.loads((tmp_path / 'config.json').read_text())['accum_steps'] == 2
  assert json.loads((tmp_path / 'memory.json').read_text())['peak'] == peak
  config.memory_limit_mb -= 0.001
  train.train_and_evaluate(config, tmp_path)
  assert 'chose accum_steps=4' in capsys.readouterr().out


@pytest.mark.usefixtures('small_model')
def test_the_floor_that_is_named_is_accepted(tiny, tmp_path, capsys):
  config = make_config(
      tiny, batch_size=4, memory_limit_mb=0.06, max_updates=1, momentum=0.0,
      accumulation='multisteps')
  with pytest.raises(InputError, match='floor is.*weights') as refusal:
    train.train_and_evaluate(config, tmp_path / 'run')
  assert not list(tmp_path.iterdir())
  floor = float(re.search(r'floor is (\S+)', str(refusal.value))[1])
  lower = float(re.search(r'=0 lowers it to (\S+)', str(refusal.value))[1])

  config.memory_limit_mb = floor
  train.train_and_evaluate(config, tmp_path)
  sizes = json.loads((tmp_path / 'memory.json').read_text())
  peak = max(sizes['peak'], sizes['traced_peak']) / 2**20
  assert floor - 0.01 <= peak <= floor
  assert f'with a peak of {peak:.2f} MiB' in capsys.readouterr().out
  assert lines(tmp_path / 'trace.jsonl')[0]['grad_norm']

  config.update(memory_limit_mb=lower, trace_every=0)
  train.train_and_evaluate(config, tmp_path)


def test_a_batch_too_large_for_the_host_is_refused(tiny, tmp_path):
  with pytest.raises(InputError, match='batch_size=1000000000 needs.*Lower it'):
    train.train_and_evaluate(make_config(tiny, batch_size=10**9), tmp_path)
  assert not list(tmp_path.iterdir())


def test_a_hopeless_limit_is_refused_from_sizes_alone(
    tiny, tmp_path, monkeypatch):
  monkeypatch.setattr(memory, 'peak_of', None)
  with pytest.raises(InputError, match='No k fits.*state alone take 6.29 MiB'):
    train.train_and_evaluate(make_config(tiny, memory_limit_mb=1), tmp_path)
