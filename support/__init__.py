"""What a run needs besides the lesson.

To follow train.py, types.py is the only file here that you may want to read.
"""

import os

import jax

# On a CPU, older JAX (such as Colab's) can multiply by outdated weights. This
# turns the faulty code off, provided that JAX has not computed anything yet.
if jax.__version_info__ < (0, 8, 3):
  other_flags = os.environ.get('XLA_FLAGS', '')
  os.environ['XLA_FLAGS'] = f'--xla_cpu_use_xnnpack=false {other_flags}'


class InputError(ValueError):
  """The config, data, model or workdir is wrong. The message has the cure."""
