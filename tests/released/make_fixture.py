"""Packs what a released commit wrote into COMMIT.zip, beside this.

  python tests/released/make_fixture.py COMMIT

The archive holds stopped workdirs, each with the weights and metrics of the
same run, unbroken. For an earlier commit, use that commit's own script.
"""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

import jax.numpy as jnp
import numpy as np

RUNS = {
  'plain': {},
  'lr[0.1]': {  # Orbax reads brackets in a path as a pattern.
    'accumulation': 'multisteps',
    'norm': 'batch',
    'dropout_rate': 0.2,
    'weight_decay': 0.01,
    'clip_norm': 1.0,
  },
}


def write_runs(out):
  from configs import default
  import input_pipeline
  from support import workdirs
  import train

  def mostly_zeros(*args, create=train.create_model, **shapes):
    """Units whose weights are 0 stay 0, so the checkpoints pack small."""
    model = create(*args, **shapes)
    for layer in model.conv1, model.conv2, model.dense1:
      inputs, outputs = np.indices(layer.kernel.shape)[-2:]
      kept = (inputs % 64 < 4) & (outputs < 6)
      layer.kernel[...] = jnp.where(kept, 3 * layer.kernel[...], 0)
    return model

  train.create_model = mostly_zeros
  os.chdir(out)
  with np.load(input_pipeline.SAMPLE) as sample:
    np.savez('digits.npz', **{name: x[:40] for name, x in sample.items()})
  for name, overrides in RUNS.items():
    config = default.get_config()
    config.update(
      dataset='digits.npz',
      batch_size=16,
      num_epochs=2,
      learning_rate=0.05,
      trace_every=2,
      **overrides,
    )
    with tempfile.TemporaryDirectory() as unbroken:
      train.train_and_evaluate(config, unbroken)
      np.savez(f'{name}.npz', **workdirs.read(unbroken).arrays)
      shutil.copy(f'{unbroken}/metrics.jsonl', f'{name}.jsonl')
    config.max_updates = 2
    train.train_and_evaluate(config, name)
  # Pictures are large; the others name the machine or its folders.
  for pattern in '*.png', 'events.*', 'commit_success.txt':
    for path in list(out.rglob(pattern)):
      path.write_text('') if path.suffix == '.txt' else path.unlink()


def main(commit):
  here = pathlib.Path(__file__).parent.resolve()
  with tempfile.TemporaryDirectory() as folder:
    source, out = pathlib.Path(folder, 'source'), pathlib.Path(folder, 'out')
    subprocess.run(
      ['git', 'archive', '-o', f'{folder}/source.tar', commit], check=True
    )
    shutil.unpack_archive(f'{folder}/source.tar', source)
    out.mkdir()
    os.chdir(source)
    sys.path.insert(0, str(source))
    write_runs(out)
    shutil.make_archive(here / commit, 'zip', out)


if __name__ == '__main__':
  main(sys.argv[1])
