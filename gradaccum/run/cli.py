"""Flags, config files and errors on the command line."""

from collections.abc import Iterator
import contextlib
import gc
import os
import pathlib
import re
import runpy
import signal
import sys
import traceback
import warnings

from absl import flags
from absl import logging
import jax
from ml_collections import config_flags
from ml_collections import ConfigDict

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
        f'Error: {error}\nIf memory is short, use accumulation=scan with a '
        'larger accum_steps, or set memory_limit_mb; see docs/memory.md.')
  except MemoryError:
    sys.exit('Error: the host is out of memory. Lower batch_size.')
  except KeyboardInterrupt:
    sys.exit(128 + signal.SIGINT)


def parse_flags(argv: list[str], configs: pathlib.Path) -> list[str]:
  """Parses the flags; `--config=NAME` stands for `configs/NAME.py`."""
  logging.set_verbosity(logging.WARNING)  # --verbosity=0 lets libraries talk.
  flag = flags.FLAGS['config']
  flag.help += _describe_keys(configs / 'default.py')
  # The flag only collects the text. Its own parser cuts a path at the first
  # colon, and loads the file through a call that Python 3.15 lacks.
  flag.parser = flags.ArgumentParser()

  with plain_errors():
    # The overrides wait until keys that the file lacks have their defaults.
    sys.argv = argv[:1]  # `config_flags` would look for them there.
    flag.parse('default')
    rest = flags.FLAGS(argv, known_only=True)
    sys.argv = argv
    flag.value = _load_config(str(flag.value), configs)
    _override(flag.value, configs, rest)

  _keep_compiled_programs()
  gc.freeze()  # Spares the garbage collector from walking all the imports.
  return argv[:1]


def _override(
    config: ConfigDict, configs: pathlib.Path, argv: list[str]
) -> None:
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


def _load_config(argument: str, configs: pathlib.Path) -> ConfigDict:
  path, parameters = _find_config(argument, configs)
  if not re.search(rb'(?<!\.)\bget_config', path.read_bytes()):
    raise errors.InputError(
        f'{path} defines no get_config(). Start from configs/quick.py.')

  try:
    config = runpy.run_path(str(path))['get_config'](*parameters)
  except (TypeError, ValueError) as error:  # Such as an ARG that doesn't fit.
    raise errors.InputError(
        f'Cannot load {path}.\n{traceback.format_exc(-1)}') from error
  if not isinstance(config, ConfigDict):
    raise errors.InputError(
        f'get_config() in {path} must return a ConfigDict, not {config!r}.')
  return config


def _find_config(
    argument: str, configs: pathlib.Path
) -> tuple[pathlib.Path, list[str]]:
  """Splits `FILE:ARG`. Either may have colons, so the longest FILE wins."""
  bundled = {path.stem: path for path in sorted(configs.glob('*.py'))}
  for colons in range(argument.count(':') + 1):
    name, *rest = argument.rsplit(':', colons)
    path = bundled.get(name.lower(), os.path.expanduser(name))
    if os.path.isfile(path):
      return pathlib.Path(path), [':'.join(rest)] if rest else []
  raise errors.InputError(
      f'--config={argument} is neither a file nor one of {", ".join(bundled)}.'
      + errors.suggest(pathlib.Path(argument).stem, bundled))


def _keep_compiled_programs() -> None:
  """Turns on JAX's cache, so that a second run starts sooner."""
  if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
    return
  home = os.environ.get('XDG_CACHE_HOME') or os.path.expanduser('~/.cache')
  jax.config.update('jax_compilation_cache_dir', f'{home}/gradaccum')
  if 'JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS' not in os.environ:
    jax.config.update('jax_persistent_cache_min_compile_time_secs', 0.05)

  # A cache that is full, shared or read-only must only cost time. JAX would
  # also put a GPU's autotuning there, where a failure to write is fatal.
  if 'JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES' not in os.environ:
    jax.config.update('jax_persistent_cache_enable_xla_caches', 'none')
  warnings.filterwarnings('ignore', 'Error .* persistent compilation cache')
