"""The example and the toolkit each judge memory, and print a table.

Their answers must be equal.
"""

import types

import jax
import pytest

import gradaccum
from gradaccum.measure import memory as toolkit_memory
from gradaccum.measure import room
import helpers
import input_pipeline
from support import memory
import train

DETAILS = 'anon 7\nactive_file 30\ninactive_file 20\ntotal_active_file 999\n'
VERSION_1 = (
  'memory/memory.limit_in_bytes',
  'memory/memory.usage_in_bytes',
  'memory/memory.stat',
)
VERSION_2 = 'memory.max', 'memory.current', 'memory.stat'


@pytest.mark.parametrize(
  'names, limit, free',
  [
    (VERSION_1, '1000', 350),
    (VERSION_2, '1000', 350),
    (VERSION_2, 'max', 5000),
    ((), '', 5000),
  ],
)
def test_free_memory_in_a_container(tmp_path, monkeypatch, names, limit, free):
  (tmp_path / 'memory').mkdir()
  for name, text in zip(names, (f'{limit}\n', '700\n', DETAILS), strict=False):
    (tmp_path / name).write_text(text)
  monkeypatch.setattr(
    'psutil.virtual_memory', lambda: types.SimpleNamespace(available=5000)
  )
  monkeypatch.setattr(memory, '_CGROUP', tmp_path)
  monkeypatch.setattr(room, '_CGROUP', tmp_path)
  assert memory.allowed_bytes(limit_mb=0) == free
  assert room.available(limit_mb=0) == free


@pytest.mark.parametrize(
  'error, expected',
  [
    (MemoryError(), True),
    (jax.errors.JaxRuntimeError('RESOURCE_EXHAUSTED: Ran out of memory'), True),
    (ValueError('INTERNAL: Out of memory allocating 8 bytes'), True),
    (jax.errors.JaxRuntimeError('NOT_FOUND: No valid config found'), True),
    (jax.errors.JaxRuntimeError('INTERNAL: Autotuning failed'), True),
    (jax.errors.JaxRuntimeError('UNIMPLEMENTED: no such operation'), False),
    (ValueError('shapes do not match'), False),
  ],
)
def test_which_errors_mean_out_of_memory(error, expected):
  assert memory.is_out_of_memory(error) == expected
  assert toolkit_memory.is_out_of_memory(error) == expected


def test_both_tables_have_the_same_gradients(tiny, tmp_path):
  config = helpers.make_config(tiny, max_updates=1)
  helpers.fork(create_model=helpers.small_model).train_and_evaluate(
    config, tmp_path
  )
  ours = helpers.lines(tmp_path / 'trace.jsonl')

  train_set, _ = input_pipeline.load(tiny)
  superbatch = next(input_pipeline.superbatches(train_set, 16, config.seed, 0))
  report = gradaccum.watch(
    train.loss_fn, helpers.small_model(config), superbatch, 4
  )
  for field in 'loss', 'grad_norm', 'accum_norm':
    theirs = [row[field] for row in report.rows]
    assert [row[field] for row in ours] == pytest.approx(theirs, rel=1e-5)
