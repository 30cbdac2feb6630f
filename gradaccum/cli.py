"""The command line's manners, and the installed `gradaccum` command."""

from collections.abc import Iterator
import contextlib
import pathlib
import re
import runpy
import signal
import sys
import warnings

from absl import flags
from absl import logging

from gradaccum import errors
from gradaccum import memory
from gradaccum import validation


def run() -> None:
  """Runs main.py, which a wheel carries inside the package."""
  package = pathlib.Path(__file__).parent
  folder = package / 'example'
  if not folder.exists():  # An editable install.
    folder = package.parent
  sys.path.insert(0, str(folder))
  runpy.run_path(str(folder / 'main.py'), run_name='__main__')


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
  """Turns what the user can mend into a message and an exit status."""
  try:
    yield
  except (errors.InputError, errors.DivergedError, flags.Error) as error:
    sys.exit(f'Error: {error}')
  except (RuntimeError, ValueError) as error:  # JAX raises either.
    if not memory.is_out_of_memory(error):
      raise
    sys.exit(
        'Error: out of memory. Use accumulation=scan with a larger '
        'accum_steps, or let memory_limit_mb choose one; see docs/memory.md.')
  except KeyboardInterrupt:
    sys.exit(128 + signal.SIGINT)


def parse_flags(argv: list[str], configs: pathlib.Path) -> list[str]:
  """Parses the flags; `--config=NAME` stands for `configs/NAME.py`."""
  logging.set_verbosity(logging.WARNING)  # --verbosity=0 lets libraries talk.
  with plain_errors(), warnings.catch_warnings():
    # `config_flags` loads files through a call that Python has deprecated.
    warnings.filterwarnings('ignore', '.*load_module', DeprecationWarning)
    if not any(arg.partition('=')[0] == '--config' for arg in argv):
      argv = [argv[0], '--config=default', *argv[1:]]
    for i, arg in enumerate(argv):
      if override := re.match(r'--?(?:no)?config\.([^=]*)', arg):
        validation.check_keys([override[1]])
      elif arg.startswith('--config='):
        argv[i] = f'--config={_find_config(arg.partition("=")[2], configs)}'
      elif argv[i - 1] == '--config':
        argv[i] = _find_config(arg, configs)
    sys.argv = argv  # `config_flags` looks for its overrides there.
    program, *unused = flags.FLAGS(argv)
    if unused:
      raise errors.InputError(
          f'Unexpected argument {unused[0]!r}. Write overrides as '
          '--config.KEY=VALUE.')
  return [program]


def _find_config(name: str, configs: pathlib.Path) -> str:
  bundled = {path.stem: path for path in sorted(configs.glob('*.py'))}
  path = bundled.get(name.lower(), pathlib.Path(name).expanduser())
  if not path.is_file():
    raise errors.InputError(
        f'--config={name} is neither a file nor one of {", ".join(bundled)}.'
        + errors.suggest(path.stem, bundled))
  if b'get_config' not in path.read_bytes():
    raise errors.InputError(
        f'{path} defines no get_config(). Start from configs/quick.py.')
  return str(path)
