"""Resizes images and feature maps."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Real

from fsjax import backend


def resize_images(
    images: Real[Array, "batch _ _ channels"], height: int, width: int
) -> Float[Array, "batch {height} {width} channels"]:
    """Resizes by cubic interpolation with antialiasing, which is one product for each axis.

    A GPU takes the channels first. With three channels last, XLA fuses a transposition into the
    second product that its default tile sizes cannot cover, and fails unless it can autotune.
    """
    (batch_size, *_, channels), x = images.shape, images.astype(jnp.float32)
    if backend.get_target() != "gpu":
        return jax.image.resize(x, (batch_size, height, width, channels), "cubic", precision=None)
    shape = (batch_size, channels, height, width)
    planes = jax.image.resize(x.transpose(0, 3, 1, 2), shape, "cubic", precision=None)
    return planes.transpose(0, 2, 3, 1)
