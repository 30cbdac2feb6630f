"""Configs, flags and `memory_limit_mb`. A refusal writes nothing."""

import json
import re

import jax
from ml_collections import ConfigDict
import numpy as np
import pytest

from configs import default
import helpers
from helpers import make_config
import input_pipeline
from support import InputError, settings, sizes
import train

pytestmark = pytest.mark.usefixtures('tiny_sample')
# Runs main.py's `main` on each list of flags, as Python 3.15 would.
MAIN = """
import importlib.machinery, json, sys
from absl import app, flags
from support import settings
import train

def job(config, workdir):
  if workdir.isupper():
    raise RuntimeError(workdir)
  sys.exit(settings.check(config).to_json())

train.train_and_evaluate = job
importlib.machinery.SourceFileLoader.load_module = None
earlier_flags = list(flags.FLAGS)
for argv in json.loads(sys.argv[1]):
  for name in set(flags.FLAGS) - set(earlier_flags):
    delattr(flags.FLAGS, name)
  flags.FLAGS.unparse_flags()
  sys.modules.pop('main', None)
  import main
  try:
    main.main(main.parse_flags(['main.py', *argv]))
  except BaseException as end:
    print(json.dumps([type(end).__name__, str(end)]))
"""


@pytest.mark.parametrize(
  'overrides, message',
  [
    (
      {'accumulation': 'multistep'},
      "'multistep' must be one of scan, multisteps",
    ),
    ({'accumulation': 'x', 'memory_limit_mb': 99}, "'x' must be one of scan"),
    ({'acum_steps': 2}, 'Did you mean accum_steps'),
    ({'optimizer': 'adam'}, "optimizer='adam'.*adamw"),
    ({'model': 'resnet'}, 'one of cnn, mlp'),
    ({'norm': 'layer'}, 'none, group or batch'),
    ({'batch_size': 0}, 'batch_size=0.*at least 1'),
    ({'batch_size': 1.5}, 'a whole number'),
    ({'batch_size': '16'}, 'a whole number'),
    ({'batch_size': 10**12}, 'batch_size=1000000000000 is too large'),
    ({'accum_steps': -4}, 'accum_steps=-4'),
    ({'num_epochs': 0}, 'num_epochs=0'),
    ({'learning_rate': np.nan}, 'learning_rate=nan'),
    ({'learning_rate': np.inf}, 'learning_rate=inf'),
    ({'dropout_rate': 1.0}, 'below 1'),
    ({'resume': 'no'}, 'True or False'),
    ({'dataset': 'nowhere.npz'}, 'neither a path'),
    ({'dataset': '~nouser/digits'}, 'unknown user'),
    ({'num_epochs': 10**11}, 'more updates than a schedule can count'),
    ({'class_weights': np.ones(2000)}, 'config.class_weights cannot be stored'),
    ({'activation': jax.nn.relu}, 'config.activation cannot be stored'),
    ({'nested': {'limits': [np.inf]}}, 'config.nested cannot be stored'),
    ({'batch_size': 64, 'accum_steps': 10}, 'multiple of accum_steps=10'),
  ],
)
def test_bad_config(tmp_path, overrides, message):
  with pytest.raises(InputError, match=message):
    train.train_and_evaluate({**make_config(), **overrides}, tmp_path / 'run')
  assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
  'name', ['file', 'file/below', 'gs://bucket', '', '~nouser/run']
)
@pytest.mark.usefixtures('small_model')
def test_unwritable_workdir(tmp_path, name, monkeypatch):
  monkeypatch.chdir(tmp_path)
  (tmp_path / 'file').touch()
  with pytest.raises(
    InputError, match='Cannot write to|a local folder|unknown user'
  ):
    train.train_and_evaluate(make_config(), name)


def test_case_and_whole_numbers_are_forgiven_in_a_copy():
  given = make_config('Sample', accumulation='MultiSteps', learning_rate=1)
  config = settings.check(given)
  assert config.accumulation == 'multisteps'
  assert isinstance(config.learning_rate, float)
  assert given.accumulation == 'MultiSteps'
  assert len(input_pipeline.load(config.dataset)[0]) == 40


def test_none_ignores_k():
  config = make_config(accumulation='none', accum_steps=7)
  assert sizes.choose_k(settings.check(config), estimator=None) == 1


def test_every_number_is_checked():
  for key, value in default.get_config().items():
    if not isinstance(value, str):
      with pytest.raises(InputError, match=f'{key}=-2'):
        settings.check({key: -2})


def test_own_keys_are_kept_and_missing_ones_take_their_defaults():
  given = ConfigDict(
    {'smoothing': 0.1, 'min_learning_rate': 0.0, 'model': 'resnet'}
  )
  assert settings.check(given).to_dict() == {**default.get_config(), **given}


# Each command line, and a pattern for the config or the message that it gives.
COMMANDS = {
  '--config=Quick --config.dataset x': '"dataset": "x".*"num_epochs": 5',
  '--config.seed=7 --config=C:/mine.py': '"seed": 7.*"arg": null',
  '--config=C:/mine.py:D:/data': '"arg": "D:/data"',
  '--config.resume': '"resume": true',
  '--config.max_updates -1': '"max_updates": -1',
  '--work_dir=x': r'^Error: .*Did you mean --workdir=x\?',
  '--accum_steps=8': r'^Error: .*Did you mean --config.accum_steps=8\?',
  '--config.acum_steps=8': r'^Error: .*Did you mean --config.accum_steps=8\?',
  '--config.accum_steps=four': '^Error: .*a whole number.*accum_steps=4',
  '--config.seed.part=1': '^Error: Cannot override',
  '--config=quik': '^Error: .*quik.*default, quick',
  '--config=~nouser/mine.py': '^Error: .*unknown user',
  '--config=models.py': '^Error: .*get_config',
  '--mode=fast': '^Error: .*train.compare',
  '--zzz': '^Error: .*--help',
  'accum_steps=2': '^Error: .*--config.KEY=VALUE',
  '--process_id=1': '^Error: .*--coordinator_address',
  '--workdir=RESOURCE_EXHAUSTED': '(?s)^Error: RESOURCE.*accum_steps',
}


@pytest.fixture(scope='module')
def endings(example):
  """Returns the exception, and its text, that ends each command line."""
  (example / 'C:').mkdir()
  (example / 'C:' / 'mine.py').write_text(
    'import ml_collections\n'
    'def get_config(arg=None):\n'
    '  return ml_collections.ConfigDict({"arg": arg})'
  )
  argvs = {command: ['--workdir=w', *command.split()] for command in COMMANDS}
  argvs |= {'no workdir': [], 'a bug': ['--workdir=BUG']}
  out = helpers.python(
    '-c', MAIN, json.dumps(list(argvs.values())), cwd=example
  ).stdout
  return dict(zip(argvs, map(json.loads, out.splitlines()), strict=True))


@pytest.mark.parametrize('command', COMMANDS)
def test_flags(endings, command):
  kind, text = endings[command]
  assert kind == 'SystemExit'
  assert re.search(COMMANDS[command], text), text
  assert not re.search(r'Error\(|Traceback', text)


def test_a_missing_workdir_is_asked_for(endings):
  assert '--workdir=runs/quick' in endings['no workdir'][1]


def test_a_bug_keeps_its_traceback(endings):
  assert endings['a bug'] == ['RuntimeError', 'BUG']


def test_help_opens_with_a_command_and_explains_every_key(example):
  out = helpers.python('main.py', '--help', check=False, cwd=example).stdout
  assert out.startswith('python main.py --workdir=runs/quick --config=quick\n')
  for key in default.get_config():
    assert re.search(rf'config.{key} = \S+ +# \w', out), key


@pytest.mark.usefixtures('small_model')
def test_a_limit_picks_the_smallest_k_that_fits(tmp_path, capsys):
  config = make_config(
    batch_size=256, accum_steps=7, trace_every=0, max_updates=0
  )
  tx, _ = train.create_optimizer(config, 1)
  estimator = helpers.estimator(
    train.switch, helpers.small_model(config), tx, 256
  )
  peak = estimator.sizes('scan', 2)['peak']
  for limit, k in (peak, 2), (peak - 1, 4):
    config.memory_limit_mb = limit / 2**20
    train.train_and_evaluate(config, tmp_path)
    assert f'in k = {k} micro-batches' in capsys.readouterr().out
    assert json.loads((tmp_path / 'memory.json').read_text())['peak'] <= limit


@pytest.mark.usefixtures('small_model')
def test_the_floor_that_is_named_is_accepted(tmp_path):
  config = make_config(
    batch_size=4,
    memory_limit_mb=0.001,
    max_updates=1,
    momentum=0.0,
    accumulation='multisteps',
  )
  with pytest.raises(InputError, match='at least') as refusal:
    train.train_and_evaluate(config, tmp_path)
  floor = float(re.search(r'at least (\S+)', str(refusal.value))[1])
  config.memory_limit_mb = floor
  train.train_and_evaluate(config, tmp_path)
  peak = json.loads((tmp_path / 'memory.json').read_text())['peak'] / 2**20
  assert floor - 0.011 <= peak <= floor


@pytest.mark.usefixtures('small_model')
def test_a_run_leaves_its_config_alone(tmp_path):
  config = make_config(memory_limit_mb=100, accum_steps=7, max_updates=0)
  before = config.to_dict()
  train.train_and_evaluate(config, tmp_path)
  assert config.to_dict() == before
  assert json.loads((tmp_path / 'config.json').read_text())['accum_steps'] == 1
