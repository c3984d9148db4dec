"""The user's backbone of `custom-backbone.zip`, whose key is a checksum of this module's `repr`."""

from flax import linen as nn

import fsjax


class Patches(nn.Module):
    @nn.compact
    def __call__(self, pixels):
        return nn.tanh(nn.Conv(8, (8, 8), 8)(pixels / 255 - 0.5))


BACKBONE = fsjax.Backbone(Patches(), stride=8, image_size=32)
