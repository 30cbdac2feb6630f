"""`gradaccum.compare`, which compares the released strategies."""

from collections.abc import Callable
import os
import types
from typing import Any

from ml_collections import ConfigDict

from gradaccum._released import _adapter
from gradaccum._released import accumulation
from gradaccum.run import _compare


def run(
    config: ConfigDict, workdir: str | os.PathLike[str],
    loss_fn: accumulation.LossFn, create_optimizer: Callable,
    create_model: Callable | None = None, defaults: ConfigDict | None = None,
) -> list[dict[str, Any]]:
  """Prints the sweeps, writes compare.json and .png; returns the rows."""
  train = types.SimpleNamespace(
      loss_fn=loss_fn, create_optimizer=create_optimizer,
      create_model=create_model)
  return _compare.sweep(config, workdir, _adapter.as_train(train), defaults)
