"""The data that a config names, and the model that fits that data."""

from collections.abc import Callable
import dataclasses
import functools
from typing import Any, Self

from flax import nnx
import jax
from ml_collections import ConfigDict
import optax

from gradaccum import accumulation
from gradaccum import parallel
from gradaccum.errors import InputError
from gradaccum.measure import _compile
from gradaccum.measure import _room
from gradaccum.measure import memory
from gradaccum.measure.tables import mib
from gradaccum.mnist import data
from gradaccum.mnist import models


def load_data(config: ConfigDict) -> tuple[data.Split, data.Split]:
  """Returns both splits, if the host has room for a superbatch of them."""
  train_set, test_set = data.load(config.dataset)
  batch = data.blank_batch(config.batch_size, train_set.images.shape[1:])
  # It is there twice while it is padded, or copied to a device.
  need, free = 2 * memory.nbytes(batch), _room.free_on_host()
  with parallel.together():
    if need > free:
      raise InputError(
          f'batch_size={config.batch_size} needs {mib(need)} for its images '
          f'alone, and {mib(free)} is free. Lower it: the training set has '
          f'{len(train_set):,} examples.')
  return train_set, test_set


def has_batchnorm(state: accumulation.State) -> bool:
  return bool(nnx.state(accumulation.to_model(state), nnx.BatchStat))


@dataclasses.dataclass
class Blueprint:
  """All that it takes to build the first state."""

  create_model: Callable
  config: ConfigDict
  tx: optax.GradientTransformation
  image_shape: tuple
  num_classes: int

  @classmethod
  def for_data(
      cls, create_model: Callable, config: ConfigDict,
      tx: optax.GradientTransformation, *splits: data.Split,
  ) -> Self:
    image_shape = splits[0].images.shape[1:]
    classes = 1 + max(int(split.labels.max()) for split in splits)
    if image_shape == (28, 28, 1):  # An excerpt of MNIST may lack the 9.
      classes = max(classes, 10)
    return cls(create_model, config, tx, image_shape, classes)

  @functools.cached_property
  def shapes(self) -> accumulation.State:
    """The state's shapes, as it lies on the devices, to compile with."""
    return parallel.replicate_shapes(self._init.eval_shape())

  def start_compiling(self) -> Any:
    return _compile.start(self._init.lower())

  def first_state(self) -> accumulation.State:
    return self._init()

  def to_json(self) -> dict[str, Any]:
    """What loading the model will need to know."""
    model = accumulation.to_model(self.shapes)
    return {
        'image_shape': self.image_shape, 'num_classes': self.num_classes,
        'own_model': type(model) not in (models.CNN, models.MLP)}

  @functools.cached_property
  def _init(self) -> Any:
    def init() -> accumulation.State:
      model = self.create_model(self.config, self.image_shape, self.num_classes)
      return accumulation.init(model, self.tx)

    return jax.jit(init, compiler_options=_compile.haste())
