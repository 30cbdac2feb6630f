"""What each release stored still opens. released/make_fixture.py packs that."""

import json
import shutil

import numpy as np
import pytest

import helpers
import input_pipeline
from support import workdirs
import train


@pytest.mark.parametrize(
  'name', ['plain', pytest.param('lr[0.1]', marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
  'commit', ['43d93a8', '7fe40d1', 'a3c83d0', 'e3f053e', '0e4e90c']
)
def test_a_workdir_loads_and_resumes_to_the_same_end(
  commit, name, tmp_path, monkeypatch
):
  shutil.unpack_archive(helpers.ROOT / f'tests/released/{commit}.zip', tmp_path)
  monkeypatch.setattr(input_pipeline, 'SAMPLE', tmp_path / 'digits.npz')
  path, before = tmp_path / name, helpers.snapshot(tmp_path)
  assert train.load_model(path).dense2.bias[...].any()  # It starts at zero.
  assert helpers.snapshot(tmp_path) == before

  stored = json.loads((path / 'config.json').read_text())
  train.train_and_evaluate(
    stored | {'resume': True, 'max_updates': -1, 'dataset': 'sample'}, path
  )
  arrays = workdirs.read(path).arrays
  with np.load(tmp_path / f'{name}.npz') as expected:
    # At an epoch's end, its sums are zero or absent.
    assert set(arrays) == {x for x in expected if not x.startswith('epoch.')}
    for key, array in arrays.items():
      np.testing.assert_allclose(array, expected[key], 1e-5, 1e-6, key)
  for ours, theirs in zip(
    helpers.lines(path / 'metrics.jsonl'),
    helpers.lines(tmp_path / f'{name}.jsonl'),
    strict=True,
  ):
    theirs['examples_per_second'] = ours['examples_per_second']
    assert ours == pytest.approx(theirs, rel=1e-5)
  assert (
    (path / 'trace.jsonl').read_bytes().startswith(before[path / 'trace.jsonl'])
  )
