"""`run.start_run`, which 7fe40d1's train.py calls, on today's `Run`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
import contextlib
import os
from typing import Any

from flax import nnx
from ml_collections import ConfigDict
import optax

from gradaccum._released import _adapter
from gradaccum._released import accumulation
from gradaccum._released.accumulation import State
from gradaccum.errors import choose
from gradaccum.errors import InputError
from gradaccum.errors import suggest
from gradaccum.mnist import data
from gradaccum.run import _run
from gradaccum.run import validation


def check_keys(keys: Iterable[str]) -> None:
  for key in keys:
    if key not in validation.KEYS:
      hint = suggest(key, validation.KEYS)
      raise InputError(f'Unknown config key {key!r}.'
                       f'{hint or " configs/default.py lists the keys."}')


@contextlib.contextmanager
def start_run(
    config: ConfigDict, workdir: str | os.PathLike[str], defaults: ConfigDict
) -> Iterator['Training']:
  """Checks the config and loads the data; at the end, sums the run up."""
  with _run.begin(config, workdir, defaults) as run:
    choose(run.config, 'accumulation', **accumulation.STRATEGIES)
    yield Training(run)


class Training:
  """A run that owns the update.

  Attributes:
    config: the checked config. `prepare` may choose its `accum_steps`.
    test_set: the examples to evaluate on.
    updates_per_epoch: the last of them may have fewer examples.
  """

  def __init__(self, run: _run.Run) -> None:
    self._run, self.config = run, run.config
    self.test_set, self.updates_per_epoch = run.test_set, run.updates_per_epoch

  def prepare(
      self, create_model: Callable, strategy: accumulation.Strategy,
      loss_fn: accumulation.LossFn, tx: optax.GradientTransformation,
      schedule: optax.Schedule,
  ) -> tuple[State, Callable[[State, data.Batch], State]]:
    """Returns the first or resumed state, and the function that updates it.

    That function is `strategy(loss_fn, tx, k)`, on all devices, and watched.
    """
    run, name = self._run, self.config.accumulation
    strategies = _adapter.strategies(
        loss_fn, {'none': accumulation.none, name: strategy})
    self._model = create_model(self.config, run.image_shape, run.num_classes)
    k = run.choose_k(self._model, tx, strategies)
    step, tx = strategies(run.watched(tx), k)[name]
    self._optimizer = nnx.Optimizer(self._model, tx, wrt=nnx.Param)
    run.start(self._model, self._optimizer, step, loss_fn, schedule)

    def update(state: State, superbatch: data.Batch) -> State:
      self._take(state)
      # Only now, since the caller may have changed the state or the batch.
      observe = run.observer(superbatch)
      run.log(step(self._model, self._optimizer, superbatch, k, observe))
      return self._state()

    return self._state(), update

  def epochs(self) -> Iterator[Iterator[data.Batch]]:
    """Yields each epoch's superbatches. A stop cuts the last epoch short."""
    return self._run.epochs()

  def end_epoch(self, state: State, test: Mapping[str, Any]) -> None:
    """Logs the epoch with its test scores, and saves a checkpoint."""
    self._take(state)
    self._run.end_epoch(test)

  def _state(self) -> State:
    state = _adapter.to_state(self._model, self._optimizer)
    return state._replace(opt_state=state.opt_state.inner)  # Not watched.

  def _take(self, state: State) -> None:
    _adapter.put_back(state, self._model, self._optimizer)
