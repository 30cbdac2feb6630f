"""Puts the example on the path, and shares fixtures."""

import os
import pathlib
import signal
import sys

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))
# Left to choose, JAX may ask a cloud's metadata server about TPUs.
os.environ.setdefault('JAX_PLATFORMS', 'cpu')

import jax
import numpy as np
import pytest

import helpers
import input_pipeline
import train

# The slow checks clone and install the whole project.
collect_ignore = [] if (helpers.ROOT / '.git').exists() else ['slow']
if not (helpers.ROOT / 'gradaccum').exists():  # The example stands alone.
  collect_ignore = ['slow', 'toolkit']

# `make test` asks the compiler to hurry. In these versions it can hurry more.
if 'level=0' in os.environ.get('XLA_FLAGS', '') and (
  jax.__version_info__[:2] in [(0, 7), (0, 10)]
):
  os.environ['XLA_FLAGS'] += ' --xla_cpu_use_fusion_emitters=false'


def pytest_configure(config):
  config.addinivalue_line('markers', 'slow: left to `make test-slow`')


@pytest.fixture(scope='session', autouse=True)
def _compile_once(tmp_path_factory):
  """Many tests build the same programs anew; compile each of them once."""
  folder = tmp_path_factory.getbasetemp()
  jax.config.update('jax_compilation_cache_dir', str(folder / 'compiled'))
  os.environ['JAX_COMPILATION_CACHE_DIR'] = str(folder / 'subprocesses')
  os.environ['JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS'] = '0.1'
  jax.config.update('jax_persistent_cache_min_compile_time_secs', 0.1)
  jax.config.update('jax_default_matmul_precision', 'highest')  # For GPUs.


@pytest.fixture(autouse=True)
def _heed_ctrl_c():
  """A test run in the background would ignore it, and so would its children."""
  before = signal.signal(signal.SIGINT, signal.default_int_handler)
  yield
  signal.signal(signal.SIGINT, before)


@pytest.fixture(scope='session')
def tiny(tmp_path_factory):
  """An .npz of 40 and 21 digits: at 16 a batch, the last has 8."""
  path = tmp_path_factory.mktemp('data') / 'tiny.npz'
  with np.load(helpers.ROOT / 'support' / 'sample.npz') as sample:
    np.savez(
      path,
      **{
        name: x[: 40 if 'train' in name else 21] for name, x in sample.items()
      },
    )
  return str(path)


@pytest.fixture(scope='module')
def tiny_sample(tiny):
  """Makes those digits what `dataset='sample'` loads. Renders no pictures."""
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr('matplotlib.figure.Figure.savefig', lambda *_: None)
    patch.setattr(input_pipeline, 'SAMPLE', pathlib.Path(tiny))
    yield


@pytest.fixture(scope='session')
def example(tiny, tmp_path_factory):
  """A copy of the example alone, with those digits, to run main.py in."""
  return helpers.copy_example(tmp_path_factory.mktemp('example'), tiny)


@pytest.fixture
def small_model(monkeypatch):
  """For tests of a run in which the model plays no part."""
  monkeypatch.setattr(train, 'create_model', helpers.small_model)


@pytest.fixture
def repository(tmp_path_factory):
  """A git repository of the project's files as they are now."""
  path = tmp_path_factory.mktemp('clone') / 'project'
  path.mkdir()
  helpers.shell(
    'git ls-files -z --cached --others --exclude-standard | '
    f'tar --null -T - -cf - | tar -C {path} -xf -',
    helpers.ROOT,
  )
  helpers.shell(
    'git init -q && git add . && git -c user.name=test '
    '-c user.email=test@example.com commit -qm test',
    path,
  )
  return path
