"""The vision transformer (Dosovitskiy et al., 2021), with the options that its families need."""

import functools
from typing import Final, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from fsjax.errors import InputError
from fsjax.kernels.attention import compute_attention
from fsjax.kernels.module_mapping import scan_blocks
from fsjax.kernels.normalization import standardize
from fsjax.networks import layers
from fsjax.networks.grids import PATCH, WIDTH

# Of the depth: the blocks whose patches know parts, and still keep their texture.
PATCH_DEPTH_SHARES: Final = (1 / 2, 2 / 3)

Tokens = Float[Array, "batch tokens dim"]


class Encoding(NamedTuple):
    class_token: Float[Array, "batch dim"]
    patches: Float[Array, "blocks batch patches dim"]  # After each block but the last.


def normalize_layer(
    x: Float[Array, "*batch width"], epsilon: float = 1e-6
) -> Float[Array, "*batch width"]:
    """Layer normalisation without scale or offset, in float32."""
    return standardize(x, -1, epsilon)


class Layers(nn.Module):
    """The layers of a transformer whose biases and scales are frozen."""

    dtype: str = "float32"
    offsets: bool = True
    epsilon: float = 1e-6

    def add_offset(self, name: str, x: Array) -> Array:
        return layers.add_frozen_offset(self, f"{name}.bias", x) if self.offsets else x

    def apply_linear(self, name: str, x: Array, features: int) -> Array:
        return self.add_offset(name, layers.Linear(features, name=name)(x.astype(self.dtype)))

    def apply_norm(self, name: str, x: Tokens) -> Tokens:
        scaled = layers.apply_frozen_scale(self, f"{name}.weight", normalize_layer(x, self.epsilon))
        return self.add_offset(name, scaled)


class Block(Layers):
    """The residual stream stays in float32 for any `dtype`."""

    head_count: int = 6
    hidden_size: int = 4 * WIDTH
    is_gated: bool = False  # SwiGLU in place of GELU.

    @nn.compact
    def __call__(self, x: Tokens, query_count: int | None = None) -> Float[Array, "batch _ dim"]:
        """Returns the output for the first `query_count` tokens, or for all."""
        attended, width = self._attend(self.apply_norm("norm1", x), query_count), x.shape[2]
        attended = self.apply_linear("attention.output.dense", attended, width).astype(x.dtype)
        x = x[:, :query_count] + layers.apply_frozen_scale(self, "layer_scale1.lambda1", attended)
        size = self.hidden_size * (1 + self.is_gated)
        hidden = self.apply_linear("mlp.fc1", self.apply_norm("norm2", x), size)
        if self.is_gated:
            hidden = nn.silu(hidden[..., : self.hidden_size]) * hidden[..., self.hidden_size :]
        else:
            hidden = nn.gelu(hidden, approximate=False)
        mixed = self.apply_linear("mlp.fc2", hidden, width)
        return x + layers.apply_frozen_scale(self, "layer_scale2.lambda1", mixed.astype(x.dtype))

    def _attend(self, x: Tokens, query_count: int | None) -> Float[Array, "batch _ dim"]:
        width = x.shape[2]
        heads = [
            self.apply_linear(f"attention.attention.{name}", tokens, width).reshape(
                len(x), -1, self.head_count, width // self.head_count
            )
            for name, tokens in (("query", x[:, :query_count]), ("key", x), ("value", x))
        ]
        return compute_attention(*heads).reshape(len(x), -1, width)


class VisionTransformer(Layers):
    """Images to the class token. Pixels past the last whole patch are not seen.

    The defaults are those of DINOv2-S.
    """

    width: int = WIDTH
    depth: int = 12
    head_count: int = 6
    hidden_size: int = 4 * WIDTH
    is_gated: bool = False
    stride: int = PATCH
    trained_grid: int = 37  # Patches along a side of the images that the positions are for.
    register_count: int = 0  # With any, positions are resampled with antialiasing.
    mean: tuple[float, ...] = layers.IMAGENET_MEAN
    std: tuple[float, ...] = layers.IMAGENET_STD

    def __call__(self, images: layers.Images) -> Float[Array, "batch dim"]:
        return self.encode(images).class_token.astype(self.dtype)

    def extract_patches(self, images: layers.Images) -> Float[Array, "batch rows columns dim"]:
        """Returns the sum of two middle blocks' normalised patches."""
        depths = [max(1, round(share * self.depth)) for share in PATCH_DEPTH_SHARES]
        hidden = self.encode(images, min(depths[-1], self.depth - 1)).patches
        patches = sum(normalize_layer(hidden[min(depth, len(hidden)) - 1]) for depth in depths)
        return jnp.reshape(patches, (len(images), images.shape[1] // self.stride, -1, self.width))

    @nn.compact
    def encode(self, images: layers.Images, depth: int | None = None) -> Encoding:
        """Runs the first `depth` blocks, or all. The later ones need no weights."""
        size, depth = self.stride, depth or self.depth
        batch, rows, columns = len(images), images.shape[1] // size, images.shape[2] // size
        if not rows * columns:
            raise InputError(
                f"the backbone needs images of {size}x{size} or more, not {images.shape[1:3]}"
            )
        x = layers.normalize_pixels(images[:, : rows * size, : columns * size], self.mean, self.std)
        x = x.reshape(batch, rows, size, columns, -1).swapaxes(2, 3)
        x = self.apply_linear("projection", x.reshape(batch, rows * columns, -1), self.width)

        def get_constant(name: str, *shape: int) -> Array:
            return self.variable("frozen", name, jnp.zeros, (*shape, self.width)).value

        grid = get_constant("positions", self.trained_grid, self.trained_grid)
        leading = get_constant("class_token")[None]
        if self.register_count:
            leading = jnp.concatenate([leading, get_constant("registers", self.register_count)])
            positions = jax.image.resize(grid, (rows, columns, self.width), "cubic")
        else:
            matrices = (_build_bicubic_matrix(n, self.trained_grid) for n in (rows, columns))
            positions = jnp.einsum("ra,cb,abw->rcw", *matrices, grid)
        x = x.astype(jnp.float32) + positions.reshape(1, -1, self.width)
        x = jnp.concatenate([jnp.broadcast_to(leading, (batch, *leading.shape)), x], 1)
        sizes = self.head_count, self.hidden_size, self.is_gated
        block = Block(self.dtype, self.offsets, self.epsilon, *sizes, parent=None)
        names = [str(index) for index in range(min(depth, self.depth - 1))]
        hidden = scan_blocks(self, block, names, x, self.dtype)
        if depth < self.depth:
            return Encoding(hidden[-1, :, 0], hidden[:, :, len(leading) :])
        last = block.clone(parent=self, name=str(self.depth - 1))(hidden[-1], query_count=1)
        return Encoding(self.apply_norm("layernorm", last)[:, 0], hidden[:, :, len(leading) :])


@functools.cache
def _build_bicubic_matrix(length: int, trained: int) -> Float[np.ndarray, "length trained"]:
    """PyTorch's bicubic resampling as a matrix. JAX's has another kernel and other edges."""
    centers = (np.arange(length) + 0.5) * trained / length - 0.5
    taps = np.floor(centers).astype(int)[:, None] + np.arange(-1, 3)
    d, a = np.abs(centers[:, None] - taps), -0.75
    near, far = ((a + 2) * d - (a + 3)) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4)
    matrix = np.zeros((length, trained), np.float32)
    indices = np.arange(length)[:, None], taps.clip(0, trained - 1)
    np.add.at(matrix, indices, np.where(d <= 1, near, far))
    return matrix
