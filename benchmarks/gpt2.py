"""The benchmarks' language models, which are made of one kind of block."""

from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp

WORDS = 1024  # In the small models.


class Block(nnx.Module):
  """With a `rank`, its two wide layers have LoRA adapters."""

  def __init__(
    self, width: int, heads: int, rank: int = 0, **options: Any
  ) -> None:
    self.norm1 = nnx.LayerNorm(width, **options)
    self.attention = nnx.MultiHeadAttention(
      heads, width, decode=False, keep_rngs=False, **options
    )
    self.norm2 = nnx.LayerNorm(width, **options)
    layer = nnx.LoRALinear if rank else nnx.Linear
    if rank:
      options |= {'lora_rank': rank, 'lora_dtype': options['dtype']}
    self.up = layer(width, 4 * width, **options)
    self.down = layer(4 * width, width, **options)

  def __call__(self, x: jax.Array) -> jax.Array:
    x += self.attention(self.norm1(x), mask=nnx.make_causal_mask(x[..., 0]))
    return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class Stack(nnx.Module):
  """Blocks stacked under a scan, as large models have them."""

  def __init__(self, blocks: list[Block]) -> None:
    self.blocks = jax.tree.map(lambda *xs: jnp.stack(xs), *blocks)

  def __call__(self, x: jax.Array) -> jax.Array:
    layer = nnx.remat(Block.__call__)
    return nnx.scan(layer, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(
      self.blocks, x
    )


def small(
  width: int,
  heads: int,
  depth: int,
  rank: int = 0,
  stacked: bool = False,
  dtype: Any = None,
) -> nnx.Module:
  """Returns a model from tokens to logits, which computes in `dtype`."""
  options: dict[str, Any] = {'dtype': dtype, 'rngs': nnx.Rngs(0)}
  blocks: list[Any] = [
    Block(width, heads, rank, **options) for _ in range(depth)
  ]
  return nnx.Sequential(
    nnx.Embed(WORDS, width, **options),
    *([Stack(blocks)] if stacked else blocks),
    nnx.Linear(width, WORDS, **options),
  )


class GPT2(nnx.Module):
  """Has distilgpt2's sizes. `embed.attend` turns its result into logits."""

  def __init__(self, rngs: nnx.Rngs) -> None:
    self.embed = nnx.Embed(50257, 768, rngs=rngs)
    self.positions = nnx.Embed(1024, 768, rngs=rngs)
    self.blocks = nnx.Sequential(*(Block(768, 12, rngs=rngs) for _ in range(6)))
    self.norm = nnx.LayerNorm(768, rngs=rngs)

  def __call__(self, tokens: jax.Array) -> jax.Array:
    x = self.embed(tokens) + self.positions.embedding[None, : tokens.shape[1]]
    return self.norm(self.blocks(x))
