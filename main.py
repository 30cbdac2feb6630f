"""Trains on MNIST with gradient accumulation, or compares the strategies.

  python main.py --workdir=runs/quick --config=configs/quick.py
"""

import pathlib

from absl import app
from absl import flags
from ml_collections import config_flags

from configs import default
from gradaccum import parallel
from gradaccum import run as runs
from gradaccum.run import cli
import train

CONFIGS = pathlib.Path(__file__).parent / 'configs'
FLAGS = flags.FLAGS

flags.DEFINE_string('workdir', None, 'Folder for the results.', required=True)
flags.DEFINE_enum(
    'mode', 'train', ['train', 'compare'],
    'Train, or measure the strategies side by side.', case_sensitive=False)
config_flags.DEFINE_config_file(
    'config', None, 'A config file, or a bundled one: default or quick.')
flags.DEFINE_string('coordinator_address', None, 'HOST:PORT of process 0.')
flags.DEFINE_integer('num_processes', None, 'How many hosts take part.')
flags.DEFINE_integer('process_id', None, 'Which of them this is, from 0.')


def main(_: list[str]) -> None:
  with cli.plain_errors():
    parallel.connect(
        FLAGS.coordinator_address, FLAGS.num_processes, FLAGS.process_id)
    if FLAGS.mode == 'compare':
      runs.sweep(FLAGS.config, FLAGS.workdir, train, default.get_config())
    else:
      train.train_and_evaluate(FLAGS.config, FLAGS.workdir)


if __name__ == '__main__':
  app.run(main, flags_parser=lambda argv: cli.parse_flags(argv, CONFIGS))
