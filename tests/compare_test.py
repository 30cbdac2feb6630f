"""`--mode=compare`, on a linear model so that it compiles quickly."""

import json

from flax import nnx
import jax
import pytest

import compare
import helpers
from helpers import make_config
import train


class Linear(nnx.Module):
  def __init__(self, config, **_):
    self.dense = nnx.Linear(784, 10, rngs=nnx.Rngs(0))
    self.norm = config.norm == 'batch'
    if self.norm:
      self.batch = nnx.BatchNorm(10, rngs=nnx.Rngs(0))

  def __call__(self, x, *_):
    x = self.dense(x.reshape(len(x), -1))
    return self.batch(x) if self.norm else x


@pytest.fixture(autouse=True)
def _one_round(monkeypatch):
  monkeypatch.setattr(compare, '_ROUNDS', 1)


def run(tiny, path, fork, **overrides):
  config = make_config(tiny, **{'batch_size': 64, **overrides})
  rows = compare.sweep(
    config, path, fork.create_model, fork.create_optimizer, fork.switch
  )
  assert rows == json.loads((path / 'compare.json').read_text())
  return rows


@pytest.mark.slow
def test_two_sweeps(tiny, tmp_path, capsys):
  (tmp_path / 'metrics.jsonl').write_text('of a training run')
  (tmp_path / 'compare.json').write_text('earlier')
  rows = run(tiny, tmp_path, helpers.fork(create_model=Linear))
  out = capsys.readouterr().out
  assert {row['accumulation'] for row in rows} == set(helpers.ALL)
  assert all(row['examples_per_second'] > 0 for row in rows)
  assert 0 < max(row['max_param_diff'] for row in rows) < 1e-6
  for sweep, sizes in [
    ('batch', [(64, 1), (64, 4), (64, 16)]),
    ('micro_batch', [(16, 1), (32, 2), (64, 4), (128, 8)]),
  ]:
    assert sizes == [
      (row['batch_size'], row['accum_steps'])
      for row in rows
      if (row['sweep'], row['accumulation']) == (sweep, 'scan')
    ]
  assert 'explain' not in out
  assert 'Accumulation saves memory here' in ' '.join(out.split())
  assert (tmp_path / 'compare.png').exists()
  assert (tmp_path / 'metrics.jsonl').read_text() == 'of a training run'
  assert (tmp_path / 'run_1' / 'compare.json').read_text() == 'earlier'


@pytest.mark.slow
def test_rows_that_do_not_fit_and_batchnorm_are_explained(
  tiny, tmp_path, capsys
):
  def exhausted(*_):
    raise jax.errors.JaxRuntimeError('RESOURCE_EXHAUSTED: Out of memory')

  def switch(accumulation, tx, k):
    strategy = train.switch(accumulation, tx, k)
    if accumulation == 'loop':
      return strategy._replace(update=exhausted)
    return strategy

  rows = run(
    tiny,
    tmp_path,
    helpers.fork(create_model=Linear, switch=switch),
    batch_size=16,
    accum_steps=2,
    norm='batch',
    memory_limit_mb=0.2,
  )
  for row in rows:
    fits = row['peak'] <= 0.2 * 2**20 and row['accumulation'] != 'loop'
    assert row['fits'] == fits == (row['examples_per_second'] is not None)
  out, unfit = capsys.readouterr().out, sum(not row['fits'] for row in rows)
  assert 0 < out.count("won't fit") <= unfit < len(rows)
  assert max(row['peak'] for row in rows) > 0.2 * 2**20
  assert 'larger differences: BatchNorm' in ' '.join(out.split())
  assert 'dropout' not in out


@pytest.mark.slow
def test_a_whole_batch_that_the_compiler_refuses_has_no_peak(
  tiny, tmp_path, capsys, monkeypatch
):
  def refuse(lowered, *args, compile_=jax.stages.Lowered.compile):
    if '<16x784' in lowered.as_text():
      raise jax.errors.JaxRuntimeError('RESOURCE_EXHAUSTED: Ran out of memory')
    return compile_(lowered, *args)

  def switch(accumulation, tx, k):
    strategy = train.switch(accumulation, tx, k)

    def update(model, optimizer, batches):
      if batches['mask'].shape[1] == 16:
        raise jax.errors.JaxRuntimeError(
          'RESOURCE_EXHAUSTED: Ran out of memory'
        )
      return strategy.update(model, optimizer, batches)

    return strategy._replace(update=update)

  monkeypatch.setattr(jax.stages.Lowered, 'compile', refuse)
  fork = helpers.fork(create_model=Linear, switch=switch)
  whole, *_ = run(tiny, tmp_path, fork, batch_size=16, accum_steps=2)
  assert (whole['peak'], whole['fits']) == (None, False)
  out = ' '.join(capsys.readouterr().out.split())
  assert "unavailable won't fit" in out
  assert 'saves memory' in out
