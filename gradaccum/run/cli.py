"""The command line's manners, and the installed `gradaccum` command."""

from collections.abc import Iterator
import contextlib
import gc
import os
import pathlib
import re
import runpy
import signal
import sys
from typing import Any
import warnings

from absl import flags
from absl import logging
import jax
from ml_collections import config_flags

from gradaccum import errors
from gradaccum.measure import memory


def run() -> None:
  """Runs main.py, which a wheel carries inside the package."""
  package = pathlib.Path(__file__).parents[1]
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
  except MemoryError:
    sys.exit('Error: the host is out of memory. Lower batch_size.')
  except KeyboardInterrupt:
    sys.exit(128 + signal.SIGINT)


def parse_flags(argv: list[str], configs: pathlib.Path) -> list[str]:
  """Parses the flags; `--config=NAME` stands for `configs/NAME.py`."""
  logging.set_verbosity(logging.WARNING)  # --verbosity=0 lets libraries talk.
  flags.FLAGS['config'].help += _describe_keys(configs / 'default.py')
  with plain_errors(), warnings.catch_warnings():
    # `config_flags` loads files through a call that Python has deprecated.
    warnings.filterwarnings('ignore', '.*load_module', DeprecationWarning)
    if not any(arg.partition('=')[0] == '--config' for arg in argv):
      argv = [argv[0], '--config=default', *argv[1:]]
    for i, arg in enumerate(argv):
      if arg.startswith('--config='):
        argv[i] = f'--config={_find_config(arg.partition("=")[2], configs)}'
      elif argv[i - 1] == '--config':
        argv[i] = _find_config(arg, configs)
    # The overrides wait until keys that the file lacks have their defaults.
    sys.argv = argv[:1]  # `config_flags` would look for them there.
    rest = flags.FLAGS(argv, known_only=True)
    sys.argv = argv
    _override(flags.FLAGS.config, configs, rest)
  _keep_compiled_programs()
  gc.freeze()  # Or every collection, and the exit, walks all that was imported.
  return argv[:1]


def _override(config: Any, configs: pathlib.Path, argv: list[str]) -> None:
  defaults = runpy.run_path(str(configs / 'default.py'))['get_config']()
  with config.unlocked():
    config.update({k: x for k, x in defaults.items() if k not in config})
  for arg in argv:
    match = re.match(r'--?(?:no)?config\.(\w*)', arg)
    if match and match[1] not in config:
      hint = errors.suggest(match[1], config) or ' --help lists the keys.'
      raise errors.InputError(f'Unknown config key {match[1]!r}.{hint}')
  overrides = flags.FlagValues()
  config_flags.DEFINE_config_dict(
      'config', config, flag_values=overrides, sys_argv=argv)
  if unused := overrides(argv)[1:]:
    raise errors.InputError(
        f'Unexpected argument {unused[0]!r}. Write overrides as '
        '--config.KEY=VALUE.')


def _describe_keys(path: pathlib.Path) -> str:
  """Lists the keys with their defaults and comments, as the file has them."""
  lines = re.findall(r'^ +config\.(\w+) = (.*)', path.read_text('utf-8'), re.M)
  return ' Override any of its keys:\n' + '\n'.join(
      f'--config.{key}={rest.replace("  # ", ": ")}' for key, rest in lines)


def _find_config(argument: str, configs: pathlib.Path) -> str:
  # In `FILE:ARG`, the second part goes to the file's `get_config`.
  name, colon, parameter = argument.partition(':')
  bundled = {path.stem: path for path in sorted(configs.glob('*.py'))}
  path = bundled.get(name.lower(), pathlib.Path(name).expanduser())
  if not path.is_file():
    raise errors.InputError(
        f'--config={name} is neither a file nor one of {", ".join(bundled)}.'
        + errors.suggest(path.stem, bundled))
  if not re.search(rb'(?<!\.)\bget_config', path.read_bytes()):
    raise errors.InputError(
        f'{path} defines no get_config(). Start from configs/quick.py.')
  # Relative, since a colon in a parent folder's name would start the argument.
  return f'{os.path.relpath(path)}{colon}{parameter}'


def _keep_compiled_programs() -> None:
  """Turns on JAX's cache, so that a second run starts sooner."""
  if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
    return
  home = os.environ.get('XDG_CACHE_HOME') or os.path.expanduser('~/.cache')
  jax.config.update('jax_compilation_cache_dir', f'{home}/gradaccum')
  if 'JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS' not in os.environ:
    jax.config.update('jax_persistent_cache_min_compile_time_secs', 0.05)
  # A cache that is full or read-only only costs time.
  warnings.filterwarnings('ignore', 'Error .* persistent compilation cache')
