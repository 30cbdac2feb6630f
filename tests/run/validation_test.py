"""Bad configs and flags get a cause and a remedy, and nothing is written."""

import json
import re

import jax
import numpy as np
import pytest

from configs import default
from gradaccum.errors import InputError
from gradaccum.run import cli
from gradaccum.run import validation
import helpers
from helpers import make_config
import train

DEFAULTS = default.get_config()


@pytest.mark.parametrize('overrides, message', [
    ({'accumulation': 'multistep'}, 'Did you mean multisteps'),
    ({'acum_steps': 2}, 'Did you mean accum_steps'),
    ({'optimizer': 'adam'}, 'Did you mean adamw'),
    ({'model': 'resnet'}, 'one of cnn, mlp'),
    ({'norm': 'layer'}, 'one of none, group, batch'),
    ({'batch_size': 0}, 'batch_size=0.*1 or more'),
    ({'batch_size': 1.5}, 'whole number'),
    ({'batch_size': '16'}, 'whole number'),
    ({'accum_steps': -4}, 'accum_steps=-4'),
    ({'num_epochs': 0}, 'num_epochs=0'),
    ({'learning_rate': np.nan}, 'learning_rate=nan'),
    ({'learning_rate': np.inf}, 'finite'),
    ({'dropout_rate': 1.0}, 'below 1'),
    ({'dtype': np.float16}, "dtype=.*can't be saved"),
    ({'resume': 'no'}, 'True or False'),
    ({'dataset': 'nowhere.npz'}, 'neither a path'),
    ({'batch_size': 64, 'accum_steps': 10}, '(?s)size=640.*accum_steps=8')])
def test_bad_config(tmp_path, overrides, message):
  config = make_config('sample')
  config = type(config)({**config, **overrides})
  with pytest.raises(InputError, match=message):
    train.train_and_evaluate(config, tmp_path / 'run')
  assert not list(tmp_path.iterdir())


@pytest.mark.parametrize('name', ['file', 'file/below'])
def test_unwritable_workdir(tmp_path, name):
  (tmp_path / 'file').touch()
  with pytest.raises(InputError, match='Cannot write to the workdir'):
    train.train_and_evaluate(make_config('sample'), tmp_path / name)


def test_case_and_whole_numbers_are_forgiven_in_a_copy(tmp_path):
  given = make_config('Sample', accumulation='MultiSteps', learning_rate=1)
  config = validation.check(given, tmp_path, DEFAULTS)
  assert (config.dataset, config.accumulation) == ('sample', 'multisteps')
  assert isinstance(config.learning_rate, float)
  assert given.accumulation == 'MultiSteps'


def test_none_ignores_k(tmp_path):
  config = make_config('sample', accumulation='none', accum_steps=7)
  assert validation.check(config, tmp_path, DEFAULTS).accum_steps == 1


def test_every_key_is_checked():
  assert set(default.get_config()) == set(validation.KEYS)


@pytest.mark.parametrize('flag, message', [
    ('--config.acum_steps=2', 'Did you mean accum_steps'),
    ('--config.batch_size=many', 'batch_size'),
    ('--config.accum_steps=10', 'batch_size=1280'),
    ('--config=quik', 'Did you mean quick'),
    ('--config=main.py', 'defines no get_config'),
    ('--wrkdir=x', 'wrkdir'),
    ('--process_id=1', '--coordinator_address'),
    ('accum_steps=2', '--config.KEY=VALUE')])
@pytest.mark.slow
def test_bad_flags(tmp_path, flag, message):
  result = helpers.python(
      'main.py', f'--workdir={tmp_path}/run', '--config=quick', flag,
      check=False)
  assert result.returncode == 1
  assert message in result.stderr
  assert len(result.stderr.splitlines()) <= 2
  assert not list(tmp_path.iterdir())


def test_own_keys_are_kept_and_missing_ones_take_their_defaults(tmp_path):
  given = type(default.get_config())({'smoothing': 0.1, 'model': 'ResNet'})
  config = validation.check(given, tmp_path, default.get_config())
  assert config.to_dict() == default.get_config().to_dict() | given.to_dict()


def test_nested_keys_and_tuples_follow_their_defaults(tmp_path):
  defaults = default.get_config()
  defaults.mine = {'old': (1,), 'new': 2}
  given = type(defaults)({'mine': {'old': [3, 4]}})
  config = validation.check(given, tmp_path, defaults)
  assert config.mine.to_dict() == {'old': (3, 4), 'new': 2}


@pytest.mark.slow
def test_help_lists_every_key_with_its_meaning():
  out = helpers.python('main.py', '--help', check=False).stdout
  for key in validation.KEYS:
    assert re.search(rf'--config.{key}=\S+: \w', out), key


@pytest.mark.slow
def test_an_old_config_file_with_an_argument(tiny, tmp_path):
  (tmp_path / 'mine.py').write_text(
      'import ml_collections\n'
      'def get_config(seed):\n'
      '  return ml_collections.ConfigDict({"seed": int(seed), "mine": (1,)})')
  helpers.python(
      'main.py', f'--workdir={tmp_path}', f'--config={tmp_path}/mine.py:7',
      '--config.dataset', tiny, '--config.max_updates=0',
      '--config.trace_every=0', '--config.accumulation=none')
  config = json.loads((tmp_path / 'config.json').read_text())
  assert (config['seed'], config['mine'], config['momentum']) == (7, [1], 0.9)


def test_running_out_of_memory_shows_the_original_and_the_remedy():
  with (pytest.raises(SystemExit, match='(?s)in 7 bytes.*accum_steps'),
        cli.plain_errors()):
    raise jax.errors.JaxRuntimeError('RESOURCE_EXHAUSTED: in 7 bytes.')
  with (pytest.raises((SystemExit, RuntimeError), match='bad driver'),
        cli.plain_errors()):
    raise jax.errors.JaxRuntimeError('INTERNAL: Autotuning failed: bad driver')
  with pytest.raises(RuntimeError, match='a bug'), cli.plain_errors():
    raise RuntimeError('a bug')
