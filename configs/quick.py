"""A short run on the bundled sample of MNIST. It needs no network."""

import ml_collections

from configs import default


def get_config() -> ml_collections.ConfigDict:
  config = default.get_config()
  config.dataset = 'sample'
  config.num_epochs = 5
  config.learning_rate = 0.1  # A higher one is unstable in so short a run.
  config.trace_every = 4  # Often enough for the learning curves.
  return config
