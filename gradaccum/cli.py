"""The `gradaccum` command: the example's main.py, which a wheel carries."""

import pathlib
import runpy
import sys


def run() -> None:
  package = pathlib.Path(__file__).parent
  folder = package / 'example'
  if not folder.exists():  # An editable install.
    folder = package.parent
  sys.path.insert(0, str(folder))
  runpy.run_path(str(folder / 'main.py'), run_name='__main__')
