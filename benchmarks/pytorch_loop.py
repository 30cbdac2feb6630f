"""The rival: our CNN, trained by a PyTorch accumulation loop."""

from collections.abc import Callable
import importlib
from typing import Any

import numpy as np

BATCH, K = 128, 4


def create(images: np.ndarray, labels: np.ndarray) -> Callable:
  """Returns a function that trains for an epoch."""
  torch: Any = importlib.import_module('torch')
  nn, channels_last = torch.nn, torch.channels_last
  model = nn.Sequential(
    nn.Conv2d(1, 32, 3, padding=1),
    nn.ReLU(),
    nn.AvgPool2d(2),
    nn.Conv2d(32, 64, 3, padding=1),
    nn.ReLU(),
    nn.AvgPool2d(2),
    nn.Flatten(),
    nn.Linear(3136, 256),
    nn.ReLU(),
    nn.Linear(256, 10),
  ).to(memory_format=channels_last)
  optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
  x, y = torch.tensor(images), torch.tensor(labels).long()

  def logits(x: Any) -> Any:
    x = x.reshape(-1, 1, 28, 28) / 255
    return model(x.contiguous(memory_format=channels_last))

  def epoch() -> None:
    for superbatch in torch.randperm(len(y)).split(BATCH):
      optimizer.zero_grad()
      for rows in superbatch.chunk(K):
        (nn.functional.cross_entropy(logits(x[rows]), y[rows]) / K).backward()
      optimizer.step()

  return epoch
