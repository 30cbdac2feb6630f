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
from absl import flags
import main

def job(config, workdir):
  if workdir.isupper():
    raise RuntimeError(workdir)
  sys.exit(main.settings.check(config).to_json())

main.train.train_and_evaluate = job
importlib.machinery.SourceFileLoader.load_module = None
for argv in json.loads(sys.argv[1]):
  flags.FLAGS.unparse_flags()
  try:
    main.main(flags.FLAGS(['main.py', '--workdir=w', *argv], known_only=True))
  except BaseException as end:
    print(json.dumps([type(end).__name__, str(end)]))
"""


@pytest.mark.parametrize(
  'overrides, message',
  [
    ({'accumulation': 'multistep'}, "'multistep' is none of scan, multisteps"),
    ({'accumulation': 'x', 'memory_limit_mb': 99}, "'x' is none of scan"),
    ({'acum_steps': 2}, 'Did you mean accum_steps'),
    ({'optimizer': 'adam'}, "optimizer='adam'.*adamw"),
    ({'model': 'resnet'}, 'none of cnn, mlp'),
    ({'norm': 'layer'}, 'none, group or batch'),
    ({'batch_size': 0}, 'batch_size=0.*at least 1'),
    ({'batch_size': 1.5}, 'type int'),
    ({'batch_size': '16'}, 'type int'),
    ({'batch_size': 10**12}, 'batch_size=1000000000000 is too large'),
    ({'accum_steps': -4}, 'accum_steps=-4'),
    ({'num_epochs': 0}, 'num_epochs=0'),
    ({'learning_rate': np.nan}, 'learning_rate=nan'),
    ({'learning_rate': np.inf}, 'learning_rate=inf'),
    ({'dropout_rate': 1.0}, 'below 1'),
    ({'resume': 'no'}, 'type bool'),
    ({'dataset': 'nowhere.npz'}, 'neither a path'),
    ({'memory_limit_mb': 1}, 'No k fits.*at least 6.30'),
    ({'batch_size': 64, 'accum_steps': 10}, 'multiple of accum_steps=10'),
  ],
)
def test_bad_config(tmp_path, overrides, message):
  with pytest.raises(InputError, match=message):
    train.train_and_evaluate({**make_config(), **overrides}, tmp_path / 'run')
  assert not list(tmp_path.iterdir())


@pytest.mark.parametrize('name', ['file', 'file/below', 'gs://bucket', ''])
@pytest.mark.usefixtures('small_model')
def test_unwritable_workdir(tmp_path, name, monkeypatch):
  monkeypatch.chdir(tmp_path)
  (tmp_path / 'file').touch()
  with pytest.raises(InputError, match='Cannot write to|a local folder'):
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
  assert settings.check(config).accum_steps == 1


def test_every_number_is_checked():
  for key, value in default.get_config().items():
    if not isinstance(value, str):
      with pytest.raises(InputError, match=f'{key}=-2'):
        settings.check({key: -2})


def test_own_keys_are_kept_and_missing_ones_take_their_defaults():
  given = ConfigDict({'smoothing': 0.1, 'model': 'resnet'})
  assert settings.check(given).to_dict() == {**default.get_config(), **given}


def test_flags(example, tmp_path):
  (file := tmp_path / 'C:' / 'mine.py').parent.mkdir()
  file.write_text(
    'import ml_collections\n'
    'def get_config(arg=None):\n'
    '  return ml_collections.ConfigDict({"arg": arg})'
  )
  cases = {
    '--config=Quick --config.dataset x': '"dataset": "x".*"num_epochs": 5',
    f'--config={file} --config.seed=7': '"seed": 7.*"arg": null',
    f'--config={file}:D:/data': '"arg": "D:/data"',
    '--config.resume': '"resume": true',
    '--config.acum_steps=2': '^Error: .*acum_steps',
    '--config.batch_size=many': '^Error: .*batch_size',
    '--config=quik': '^Error: .*quik',
    '--config=models.py': '^Error: .*get_config',
    '--wrkdir=x': '^Error: .*wrkdir',
    'accum_steps=2': '^Error: .*--config.KEY=VALUE',
    '--process_id=1': '^Error: .*--coordinator_address',
    '--workdir=RESOURCE_EXHAUSTED': '(?s)^Error: RESOURCE.*accum_steps',
  }
  argvs = [*map(str.split, cases), ['--workdir=BUG']]
  out = helpers.python('-c', MAIN, json.dumps(argvs), cwd=example).stdout
  *ends, bug = map(json.loads, out.splitlines())
  for (kind, text), wanted in zip(ends, cases.values(), strict=True):
    assert kind == 'SystemExit' and re.search(wanted, text), text
    assert text.count('\n') <= 2
  assert bug == ['RuntimeError', 'BUG']


def test_help_lists_every_key_with_its_meaning(example):
  out = helpers.python('main.py', '--help', check=False, cwd=example).stdout
  for key in default.get_config():
    assert re.search(rf'--config.{key}=\S+ +# \w', out), key


def test_without_the_toolkit_it_says_how_to_get_it(monkeypatch, tiny):
  monkeypatch.setattr('importlib.util.find_spec', lambda _: None)
  with pytest.raises(InputError, match='dataset=PATH need.*pip install'):
    input_pipeline.load(tiny)


@pytest.mark.usefixtures('small_model')
def test_a_limit_picks_the_smallest_k_that_fits(tmp_path, capsys):
  config = make_config(
    batch_size=256, accum_steps=7, trace_every=0, max_updates=0
  )
  peak = sizes.Sizes(
    config,
    helpers.small_model(config),
    train.create_optimizer(config, 1)[0],
    train.strategies,
    input_pipeline.load('sample')[0],
  ).of('scan', 2)['peak']
  for limit, k in (peak, 2), (peak - 1, 4):
    config.memory_limit_mb = limit / 2**20
    train.train_and_evaluate(config, tmp_path)
    assert f'in k = {k} micro-batches' in capsys.readouterr().out
    assert json.loads((tmp_path / 'memory.json').read_text())['peak'] <= limit


@pytest.mark.usefixtures('small_model')
def test_the_floor_that_is_named_is_accepted(tmp_path):
  config = make_config(
    batch_size=4,
    memory_limit_mb=0.06,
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


def test_a_hopeless_limit_compiles_nothing(tmp_path, monkeypatch):
  monkeypatch.setattr(jax, 'make_jaxpr', None)
  with pytest.raises(InputError, match='No k fits'):
    train.train_and_evaluate(make_config(memory_limit_mb=1), tmp_path)
