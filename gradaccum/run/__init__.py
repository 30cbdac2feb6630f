"""A run from the command line: its checks, workdir, logs and checkpoints."""

from gradaccum.run.compare import sweep
from gradaccum.run.scores import means
from gradaccum.run.training import begin
from gradaccum.run.workdir import load_model

__all__ = ['begin', 'load_model', 'means', 'sweep']
