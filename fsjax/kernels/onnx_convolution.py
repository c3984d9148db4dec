"""Convolution in the one layout that ONNX has, for its gradient in the input too."""

import jax
import jax.numpy as jnp

from fsjax.kernels.layout import FeatureMap


def convolve_channels_first(
    x: FeatureMap, kernel: FeatureMap, stride: int, reflect: bool
) -> FeatureMap:
    """Convolves in NCHW. A runtime cancels the transpositions between consecutive layers."""
    x, margin, axes = jnp.moveaxis(x, -1, 1), len(kernel) // 2, range(x.ndim - 2)
    if reflect:
        x, margin = jnp.pad(x, [(0, 0)] * 2 + [(margin, margin) for _ in axes], "reflect"), 0
    size, kernel, lengths = len(kernel), kernel.transpose(-1, -2, *axes), x.shape[2:]

    def forward(x: FeatureMap) -> FeatureMap:
        margins = [(margin, margin) for _ in axes]
        return jax.lax.conv_general_dilated(x, kernel, [stride for _ in axes], margins)

    def backward(_: None, cotangent: FeatureMap) -> tuple[FeatureMap]:
        for axis in range(2, x.ndim):  # Zeros where the stride skipped.
            spaced = jnp.stack([cotangent, *[jnp.zeros_like(cotangent)] * (stride - 1)], axis + 1)
            cotangent = jax.lax.collapse(spaced, axis, axis + 2)
        before = size - 1 - margin
        pairs = zip(lengths, cotangent.shape[2:], strict=True)
        margins = [(before, length + margin - spaced_length) for length, spaced_length in pairs]
        if min(after for _, after in margins) < 0:  # ONNX cannot crop by padding.
            cotangent, margins = cotangent[..., *map(slice, lengths)], [(0, 0) for _ in axes]
        flipped = jnp.flip(kernel.swapaxes(0, 1), tuple(range(2, x.ndim)))
        return (jax.lax.conv_general_dilated(cotangent, flipped, [1 for _ in axes], margins),)

    convolve = jax.custom_vjp(forward)
    convolve.defvjp(lambda x: (forward(x), None), backward)
    return jnp.moveaxis(convolve(x), 1, -1)
