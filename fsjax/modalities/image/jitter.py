"""Varies the pose and the light of a normal photo, as they vary on a production line."""

import numpy as np
from PIL import Image

from fsjax.io.images import Pixels

# The variation that is normal. Shifts are shares of the side.
MAX_SHIFT, MAX_DEGREES, MAX_SCALE_CHANGE, MAX_GAIN_CHANGE = 0.05, 5.0, 0.05, 0.2
# A frame that is more oblong turns less, or its ends would leave the view.
MAX_TURNING_ASPECT = 1.5
PADDING_SHARE = 0.15


def jitter_image(pixels: Pixels, seed: int) -> Pixels:
    """Returns the image with a random pose and gain, mirrored where it leaves the frame."""
    size = np.array(pixels.shape[1::-1])
    *shift, angle, scale, gain = np.random.default_rng(seed).uniform(-1, 1, 5)
    angle *= np.radians(MAX_DEGREES) * min(1, MAX_TURNING_ASPECT * size.min() / size.max())
    cosine, sine = (1 + MAX_SCALE_CHANGE * scale) * np.array([np.cos(angle), np.sin(angle)])
    matrix, padding = np.array([[cosine, -sine], [sine, cosine]]), int(PADDING_SHARE * size.max())
    origin = padding + size * (0.5 + MAX_SHIFT * np.array(shift)) - matrix @ size / 2
    transform = size.tolist(), Image.Transform.AFFINE, np.c_[matrix, origin].ravel().tolist()
    planes = [
        Image.fromarray(np.pad(plane, padding, "symmetric")).transform(
            *transform, Image.Resampling.BICUBIC
        )
        for plane in np.moveaxis(pixels.astype(np.float32), -1, 0)
    ]
    varied = np.dstack(planes) * (1 + MAX_GAIN_CHANGE * gain)  # type: ignore[arg-type]
    return (varied.clip(0, 255).round() if pixels.dtype == np.uint8 else varied).astype(
        pixels.dtype
    )
