"""Names a full disk as the cause, whichever library ran into it."""

from collections.abc import Iterator
import contextlib
import errno
import os
import pathlib

from gradaccum.errors import InputError
from gradaccum.run import checkpoints

_SIGNS = [os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)]


@contextlib.contextmanager
def explained(workdir: pathlib.Path) -> Iterator[None]:
  try:
    yield
  except Exception as error:  # Orbax has only the system's words, no errno.
    if not any(sign in str(error) for sign in _SIGNS):
      raise
    folder = workdir / 'checkpoints'
    latest = checkpoints.latest(folder)
    safe = (
        f'{workdir} has no checkpoint. Free some space, and run again.'
        if latest is None else
        f'The checkpoint {folder / str(latest)} is safe. Free some space, and '
        'continue with --config.resume=True.')
    raise InputError(f'The disk is full. {safe}') from error
