"""Writes files so that a kill can't leave half of one."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from support import InputError

# Whatever a JSON file holds.
Json = Any


def expand(name: str | os.PathLike[str]) -> Path:
  """Returns the path, with a leading `~` replaced by the home folder."""
  try:
    return Path(name).expanduser()
  except RuntimeError as error:
    raise InputError(
      f'{name} starts with the home folder of an unknown user. For your own, '
      'start with ~/.'
    ) from error


def write(path: Path, body: bytes) -> None:
  path.parent.mkdir(parents=True, exist_ok=True)
  partial = path.with_name(f'.{path.name}.partial')
  with partial.open('wb') as file:
    file.write(body)
    file.flush()
    os.fsync(file.fileno())
  partial.replace(path)


def write_json(path: Path, value: object) -> None:
  write(path, to_json(value, indent=2).encode())


def to_json(value: object, indent: int | None = None) -> str:
  """Returns strict JSON. Arrays become lists; NaN and infinity become null."""
  lax_json = json.dumps(value, default=lambda array: np.asarray(array).tolist())
  finite_value = json.loads(lax_json, parse_constant=lambda _: None)
  return json.dumps(finite_value, indent=indent)


def copy_folder(source: Path, target: Path) -> None:
  """Unlike `copytree`, it sets no permissions, which some mounts refuse."""
  for path in source.rglob('*'):
    if path.is_file():
      write(target / path.relative_to(source), path.read_bytes())
