"""Random keys as plain numbers and back, for whatever can't take keys."""

from typing import Any

import jax
import jax.numpy as jnp


def unwrap(tree: Any) -> Any:
  return jax.tree.map(
      lambda x: jax.random.key_data(x) if _is_key(x) else x, tree)


def wrap(tree: Any, like: Any) -> Any:
  def wrap_one(x: Any, key: Any) -> Any:
    if not _is_key(key):
      return x
    impl = jax.random.key_impl(jnp.zeros((), key.dtype))
    return jax.random.wrap_key_data(x, impl=impl)

  return jax.tree.map(wrap_one, tree, like)


def _is_key(x: Any) -> bool:
  return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
