"""A run from the command line: its checks, workdir, logs and checkpoints."""

from gradaccum import _moved
from gradaccum.run._compare import sweep
from gradaccum.run._run import begin
from gradaccum.run._scores import means
from gradaccum.run._workdir import load_model

__all__ = ['begin', 'load_model', 'means', 'start_run', 'sweep']
__getattr__ = _moved.forward(__name__, start_run='training')
