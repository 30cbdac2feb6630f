"""`gradaccum.workdir`, for a training loop that opens its workdir itself."""

from collections.abc import Iterator
import contextlib
import os
import pathlib
from typing import Any

from ml_collections import ConfigDict

from gradaccum.mnist import data
from gradaccum.run import _workdir
from gradaccum.run._workdir import FORMAT_VERSION as FORMAT_VERSION
from gradaccum.run._workdir import load_model as load_model
from gradaccum.run._workdir import lock as lock
from gradaccum.run._workdir import move_aside as move_aside

Run = _workdir.Folder


@contextlib.contextmanager
def open_run(
    workdir: str | os.PathLike[str], config: ConfigDict,
    train_set: data.Split, test_set: data.Split,
    defaults: ConfigDict | None = None, blueprint: Any = None,
) -> Iterator[Run]:
  """Locks the workdir, then resumes the run there or moves it aside."""
  del blueprint  # Its class was private.
  path, splits = pathlib.Path(workdir).expanduser(), (train_set, test_set)
  with _workdir.open_folder(path, config, splits, defaults) as run:
    yield run
