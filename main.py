"""python %s --workdir=runs/quick --config=quick

That command trains on a bundled sample of MNIST, with gradient accumulation.
Add --config.accumulation=multisteps to use optax.MultiSteps, not lax.scan.
"""
# --help prints the text above, with this file's name in place of %s.

import inspect
import sys

from absl import app, flags, logging
from ml_collections import config_flags

import compare
from configs import default
from support import hosts, InputError, memory, settings, slips
import train

FLAGS = flags.FLAGS

flags.DEFINE_string('workdir', None, 'The folder for the results. Required.')
flags.DEFINE_enum(
  'mode',
  'train',
  ['train', 'compare'],
  'Train, or measure the strategies side by side.',
  case_sensitive=False,
)
flags.DEFINE_string(
  'config',
  'default',
  'default, quick, FILE.py or FILE.py:ARG. Override any of its keys with '
  '--config.KEY=VALUE. These are the keys, and their defaults:\n\n'
  + inspect.getsource(default.get_config),
)
flags.DEFINE_string(
  'coordinator_address', '', 'For several hosts: the HOST:PORT of process 0.'
)
flags.DEFINE_integer('num_processes', 1, 'How many hosts take part.')
flags.DEFINE_integer('process_id', 0, 'Which of them this is, from 0.')


def parse_flags(argv: list[str]) -> list[str]:
  """Parses our own flags. Returns the arguments that are left."""
  try:
    return FLAGS(argv, known_only=True)
  except flags.Error as error:
    sys.exit(f'Error: {error}. --help lists the flags.')


def parse_config(argv: list[str]) -> None:
  """Makes `FLAGS.config` the config, with each --config.KEY=VALUE applied."""
  # ml-collections' flag for files can't take a name such as `quick`, nor fill
  # in missing keys. So we read the file, and hand its flag the result.
  config = settings.read_file(FLAGS.config)
  slips.check_flag_names(argv[1:], config)
  del FLAGS.config  # Our flag makes way for that one, of the same name.
  with slips.explain_overrides(config):
    config_flags.DEFINE_config_dict('config', config, sys_argv=argv)
    _, *unused = FLAGS(argv)
  if unused:
    raise InputError(f'{unused[0]} is not a flag. Write --config.KEY=VALUE.')


def run(argv: list[str]) -> None:
  parse_config(argv)
  if FLAGS.workdir is None:
    raise InputError(
      'Name a folder for the results, as in --workdir=runs/quick.'
    )
  hosts.join(FLAGS.coordinator_address, FLAGS.num_processes, FLAGS.process_id)

  if FLAGS.mode == 'compare':
    compare.sweep(
      FLAGS.config,
      FLAGS.workdir,
      train.create_model,
      train.create_optimizer,
      train.switch,
    )
  else:
    train.train_and_evaluate(FLAGS.config, FLAGS.workdir)


def main(argv: list[str]) -> None:
  """Runs the command. Only a bug ends in a traceback."""
  logging.set_verbosity(logging.WARNING)
  try:
    run(argv)
  except (InputError, FloatingPointError) as error:
    sys.exit(f'Error: {error}')
  except KeyboardInterrupt:
    sys.exit(130)  # The shell's code for Ctrl-C.
  except Exception as error:
    if not memory.is_out_of_memory(error):
      raise
    sys.exit(
      f'Error: {error}\nIf memory is short, accumulate with a larger '
      'accum_steps, or lower memory_limit_mb if you have set it.'
    )


if __name__ == '__main__':
  app.run(main, flags_parser=parse_flags)
