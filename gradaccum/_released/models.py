"""A config's first `State`, and its shapes."""

import jax
from ml_collections import ConfigDict
import optax

from gradaccum import parallel
from gradaccum._released import accumulation
from gradaccum.mnist import models


def init_state(
    config: ConfigDict, tx: optax.GradientTransformation
) -> accumulation.State:
  """Returns the state before the first update."""
  # It runs once, and unoptimised it compiles seconds sooner.
  return jax.jit(
      lambda: accumulation.init(models.create(config), tx),
      compiler_options={'xla_backend_optimization_level': 0})()


def abstract_state(
    config: ConfigDict, tx: optax.GradientTransformation
) -> accumulation.State:
  """Returns the state's shapes, as it lies on the devices, to compile with."""
  return parallel.replicate_shapes(jax.eval_shape(
      lambda: accumulation.init(models.create(config), tx)))
