"""Writes the copy of the example that goes into Flax's `examples/`.

Run it with `make flax-example DEST=DIR`.
"""

from pathlib import Path
import sys

HERE = Path(__file__).parent
PROJECT = HERE.parent

# These keep their paths.
FROM_THE_PROJECT = [
  '*.py',
  'configs/*.py',
  'support/*.py',
  'support/sample.*',
  'notebooks/gradient_accumulation.ipynb',
  'docs/gradients.png',
  'requirements.txt',
  'requirements-tfds.txt',
  'LICENSE',
]
# These go to the top of the copy.
FROM_THIS_FOLDER = ['README.md', 'accumulation_test.py']

LICENCE_HEADER = b"""\
# Copyright 2026 The gradaccum Authors.
#
# Licensed under the Apache License, Version 2.0. LICENSE has its terms.
# SPDX-License-Identifier: Apache-2.0

"""


def write_copy(destination: Path) -> None:
  for pattern in FROM_THE_PROJECT:
    for source in PROJECT.glob(pattern):
      copy_file(source, destination / source.relative_to(PROJECT))
  for name in FROM_THIS_FOLDER:
    copy_file(HERE / name, destination / name)


def copy_file(source: Path, target: Path) -> None:
  body = source.read_bytes()
  if source.suffix == '.py':
    body = LICENCE_HEADER + body
  target.parent.mkdir(parents=True, exist_ok=True)
  target.write_bytes(body)


def main(folder: str) -> None:
  if not folder:
    sys.exit('Name a folder: make flax-example DEST=../flax/examples/gradaccum')

  try:
    destination = Path(folder).expanduser()
    if destination.exists() and any(destination.iterdir()):
      sys.exit(f'{destination} has files. Name a new folder, or an empty one.')
    write_copy(destination)
  except (OSError, RuntimeError) as error:
    sys.exit(f'Cannot write to {folder}: {error}')
  print(f'Wrote the example to {destination}')


if __name__ == '__main__':
  main(sys.argv[1] if len(sys.argv) > 1 else '')
