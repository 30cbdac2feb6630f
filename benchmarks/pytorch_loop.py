"""The rival: our CNN, trained by a PyTorch accumulation loop. It loads no JAX.

  python benchmarks/pytorch_loop.py EPOCHS FILE ...

The files are the four of MNIST: test images and labels, then training's.
"""

from collections.abc import Callable
import gzip
import importlib
import pathlib
import sys
from typing import Any

import numpy as np

BATCH, K = 128, 4


def create(images: np.ndarray, labels: np.ndarray) -> tuple[Callable, Callable]:
  """Returns functions that train for an epoch, and that test on some images."""
  torch: Any = importlib.import_module('torch')
  nn, channels_last = torch.nn, torch.channels_last
  model = nn.Sequential(
      nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2),
      nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(),
      nn.Linear(3136, 256), nn.ReLU(), nn.Linear(256, 10),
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

  def accuracy(images: np.ndarray, labels: np.ndarray) -> float:
    with torch.no_grad():
      guesses = [
          logits(x).argmax(1) for x in torch.tensor(images).split(BATCH // K)]
    return float(np.mean(torch.cat(guesses).numpy() == labels))

  return epoch, accuracy


def main(epochs: str, *files: str) -> None:
  test_x, test_y, x, y = (
      np.frombuffer(gzip.decompress(pathlib.Path(file).read_bytes()), 'u1')
      for file in files)
  epoch, accuracy = create(x[16:].reshape(-1, 784), y[8:])
  for _ in range(int(epochs)):
    epoch()
    print(f'{accuracy(test_x[16:].reshape(-1, 784), test_y[8:]):.2%}')


if __name__ == '__main__':
  main(*sys.argv[1:])
