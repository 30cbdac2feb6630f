"""A run from the command line: its checks, workdir, logs and checkpoints."""

from gradaccum.run._metrics import means
from gradaccum.run._training import start_run
from gradaccum.run.workdir import load_model

__all__ = ['load_model', 'means', 'start_run']
