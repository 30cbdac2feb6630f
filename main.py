"""Trains on MNIST with gradient accumulation, or compares the strategies."""

from pathlib import Path
import re
import runpy
import sys

from absl import app, flags, logging
import jax
from ml_collections import config_flags, ConfigDict

from support import InputError, settings
import train

CONFIGS = {x.stem: x for x in Path(__file__).parent.glob('configs/*.py')}
KEYS = re.findall(r' config\.(\w+) = (.*)', CONFIGS['default'].read_text())
FLAGS = flags.FLAGS

flags.DEFINE_string('workdir', None, 'Folder for the results.', required=True)
flags.DEFINE_enum(
  'mode',
  'train',
  ['train', 'compare'],
  'Train, or measure the strategies.',
  case_sensitive=False,
)
flags.DEFINE_string(
  'config',
  'default',
  'default, quick, or FILE[:ARG].'
  + ''.join(f'\n--config.{key}={x}' for key, x in KEYS),
)
flags.DEFINE_string('coordinator_address', '', 'HOST:PORT of process 0.')
flags.DEFINE_integer('num_processes', 1, 'How many hosts take part.')
flags.DEFINE_integer('process_id', 0, 'Which of them this is, from 0.')


def read_config(argv: list[str]) -> ConfigDict:
  """Runs the config file, and applies the --config.KEY=VALUE flags to it."""
  name, *arg = re.split(r'(?<=\.py):', FLAGS.config, maxsplit=1)
  file = str(CONFIGS.get(name.lower(), Path(name).expanduser()))
  try:
    config = settings.with_defaults(runpy.run_path(file)['get_config'](*arg))
    parse = flags.FlagValues()
    config_flags.DEFINE_config_dict('config', config, '', parse, sys_argv=argv)
    if unused := parse(argv)[1:]:
      raise ValueError(f'write {unused[0]} as --config.KEY=VALUE')
  except Exception as error:  # The file may be any Python at all.
    raise InputError(f'With --config={name}: {error!r}') from error
  return config


def join_hosts(address: str, count: int, index: int) -> None:
  if not (re.fullmatch(r'.+:\d+', address) and 0 <= index < count):
    raise InputError(
      'Several hosts need all of --coordinator_address=HOST:PORT'
      ', --num_processes=N and --process_id, from 0 to N - 1.'
    )
  jax.config.update('jax_enable_preemption_service', False)  # SIGTERM is ours.
  loopback = address.startswith(('127.', 'localhost', '[::1]'))
  jax.distributed.initialize(
    address,
    count,
    index,
    cluster_detection_method='deactivate',
    coordinator_bind_address=address if loopback else None,
  )


def main(argv: list[str]) -> None:
  logging.set_verbosity(logging.WARNING)
  hosts = FLAGS.coordinator_address, FLAGS.num_processes, FLAGS.process_id
  try:
    config = read_config(argv)
    if hosts != ('', 1, 0):
      join_hosts(*hosts)
    if FLAGS.mode == 'compare':
      settings.toolkit('compare').sweep(config, FLAGS.workdir, train)
    else:
      train.train_and_evaluate(config, FLAGS.workdir)
  except (InputError, FloatingPointError, KeyboardInterrupt) as error:
    sys.exit(f'Error: {error}' if error.args else 130)
  except (RuntimeError, ValueError) as error:  # JAX raises either.
    if 'RESOURCE_EXHAUSTED' not in str(error):
      raise
    sys.exit(f'Error: {error}\nIf memory is short, raise accum_steps.')


if __name__ == '__main__':
  app.run(main, flags_parser=lambda argv: FLAGS(argv, known_only=True))
