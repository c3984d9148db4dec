"""The bias-free LeNets of Deep SVDD (Ruff et al., 2018), which DROCC uses too."""

from flax import linen as nn
from jaxtyping import Array, Float

from fsjax.errors import InputError
from fsjax.kernels.normalization import BatchMean
from fsjax.kernels.pooling import max_pool_2x2, upsample_2x
from fsjax.networks.layers import BatchNorm, Conv, Linear

# The width of each convolution, and the size of the code: for MNIST, and for CIFAR-10.
LENETS = {"small": ((8, 4), 32), "large": ((32, 64, 128), 128)}

Pixels = Float[Array, "batch height width channels"]
Codes = Float[Array, "batch code"]


def require_images(example_shape: tuple[int, ...]) -> None:
    if len(example_shape) != 3 or min(example_shape[:2]) < 8:
        raise InputError(f"LeNet needs images of 8x8 or more, not shape {example_shape}")


class LeNet(nn.Module):
    size: str

    @nn.compact
    def __call__(self, images: Pixels, batch_mean: BatchMean | None) -> Codes:
        (widths, code), x = LENETS[self.size], images
        for width in widths:
            x = nn.leaky_relu(max_pool_2x2(BatchNorm()(Conv(width, 5)(x), batch_mean)))
        return Linear(code)(x.reshape(len(x), -1))


class MirroredLeNet(nn.Module):
    """Codes back to images of this shape."""

    size: str
    shape: tuple[int, ...]

    @nn.compact
    def __call__(self, codes: Codes, batch_mean: BatchMean | None) -> Pixels:
        widths, (height, width, channels) = LENETS[self.size][0], self.shape
        rows, columns = (-(-side >> len(widths)) for side in (height, width))
        x = Linear(rows * columns * widths[-1])(codes).reshape(len(codes), rows, columns, -1)
        for features in (*widths[-2::-1], channels):
            x = nn.leaky_relu(BatchNorm()(x, batch_mean))
            x = Conv(features, 5)(upsample_2x(x))
        return x[:, :height, :width]
