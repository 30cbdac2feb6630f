"""A language model with distilgpt2's shapes, for docs/memory.md to size."""

from flax import nnx
import jax

WORDS, POSITIONS, WIDTH, HEADS, LAYERS = 50257, 1024, 768, 12, 6


class Block(nnx.Module):

  def __init__(self, rngs: nnx.Rngs) -> None:
    self.norm1 = nnx.LayerNorm(WIDTH, rngs=rngs)
    self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
    self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
    self.norm2 = nnx.LayerNorm(WIDTH, rngs=rngs)
    self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
    self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

  def __call__(self, x: jax.Array) -> jax.Array:
    qkv = self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3, HEADS, -1)
    attended = jax.nn.dot_product_attention(
        qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], is_causal=True)
    x += self.out(attended.reshape(x.shape))
    return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class GPT2(nnx.Module):
  """Returns hidden states. `model.embed.attend` turns them into logits."""

  def __init__(self, rngs: nnx.Rngs) -> None:
    self.embed = nnx.Embed(WORDS, WIDTH, rngs=rngs)
    self.positions = nnx.Embed(POSITIONS, WIDTH, rngs=rngs)
    self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(LAYERS)))
    self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)

  def __call__(self, tokens: jax.Array) -> jax.Array:
    x = self.embed(tokens) + self.positions.embedding[None, :tokens.shape[1]]
    return self.norm(self.blocks(x))
