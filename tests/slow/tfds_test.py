"""`dataset=tfds:NAME`, through TFDS and TensorFlow, with no network."""

import gzip
import subprocess

import numpy as np
import pytest

import helpers
from helpers import shell
import input_pipeline

pytestmark = pytest.mark.slow
# TFDS builds MNIST from files put by hand. Ours are the sample's, so we tell it
# their sizes and checksums. It counts on the real numbers of examples, too.
SCRIPT = """
import hashlib, pathlib, re
import tensorflow_datasets as tfds
from tensorflow_datasets.image_classification import mnist
import input_pipeline, support, train

mnist._TRAIN_EXAMPLES, mnist._TEST_EXAMPLES = 300, 100
infos = mnist.MNIST.url_infos
for info in infos.values():
  body = pathlib.Path('data/downloads/manual', info.filename).read_bytes()
  info.size = tfds.core.utils.Size(len(body))
  info.checksum = hashlib.sha256(body).hexdigest()
mnist.MNIST.url_infos = infos

print([int(x.images.sum() + x.labels.sum())
       for x in input_pipeline.load('tfds:mnist')])
train.train_and_evaluate(
    {'dataset': 'tfds:mnist', 'max_updates': 1, 'trace_every': 0}, 'run')
try:
  input_pipeline.load('tfds:nonesuch')
except support.InputError as error:
  print(error)
"""


def test_mnist_through_tfds(tmp_path):
  if subprocess.run(['unshare', '-n', 'true'], capture_output=True).returncode:
    pytest.skip('needs `unshare -n`, to keep TFDS off the network')
  (folder := tmp_path / 'data' / 'downloads' / 'manual').mkdir(parents=True)
  sums = []
  for split, stem, size in zip(
    input_pipeline.load('sample'), ('train', 't10k'), (300, 100), strict=True
  ):
    x, y = split.images[:size, ..., 0], split.labels[:size].astype(np.uint8)
    for kind, array in ('images-idx3', x), ('labels-idx1', y):
      (folder / f'{stem}-{kind}-ubyte.gz').write_bytes(
        gzip.compress(helpers.idx(array))
      )
    sums.append(int(x.sum() + y.sum()))

  helpers.overlay(tmp_path)
  shell(
    'env/bin/python -m pip install -q --no-compile '
    f'-r {helpers.ROOT}/requirements-tfds.txt',
    tmp_path,
  )
  (tmp_path / 'script.py').write_text(SCRIPT)
  out = shell(
    f'TFDS_DATA_DIR=data XLA_FLAGS={helpers.HURRY} '
    f'PYTHONPATH={helpers.ROOT} unshare -n env/bin/python script.py',
    tmp_path,
  )
  assert str(sums) in out
  assert 'Test accuracy' in out
  assert 'Cannot load tfds:nonesuch' in out
