"""All of MNIST. Override any key with --config.KEY=VALUE."""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
  config = ml_collections.ConfigDict()

  config.accumulation = 'scan'  # The switch: scan, multisteps, loop or none.
  config.batch_size = 128  # Examples per update, over all devices.
  config.accum_steps = 4  # k, the micro-batches. It must divide batch_size.
  config.memory_limit_mb = 0.0  # If set, k is the smallest to fit these MiB.

  config.dataset = 'mnist'  # sample, fashion_mnist, kmnist, tfds:NAME, a path.
  config.model = 'cnn'  # Or mlp, whose weights outweigh its activations.
  config.norm = 'none'  # Or group, or batch (whose result depends on k).
  config.dropout_rate = 0.0  # Before the last layer; 0 is off.

  config.optimizer = 'sgd'  # Or adamw; give it a learning rate near 0.001.
  config.learning_rate = 0.2  # The schedule's peak.
  config.momentum = 0.9  # For sgd.
  config.schedule = 'cosine'  # With warm-up, counted in updates. Or constant.
  config.weight_decay = 0.0  # Once per update; 0 is off.
  config.clip_norm = 0.0  # Of the whole update's gradient; 0 is off.

  config.num_epochs = 10  # Passes over the training set.
  config.max_updates = -1  # Stop after this many updates; -1 is off.
  config.seed = 0  # For the weights, the shuffle and dropout.
  config.trace_every = 40  # Trace updates 1, 41, 81, ...; 0 is off.
  config.resume = False  # Continue the run in the workdir, if there is one.

  return config
