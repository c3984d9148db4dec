"""`Detector`'s recipes for images."""

import math
from typing import NamedTuple

import numpy as np

from fsjax.engine.schedule import Schedule
from fsjax.errors import InputError
from fsjax.methods.memory import InspectionMemory, Memory, PatchMemory
from fsjax.modalities.image.modality import ImageModality
from fsjax.networks.grids import STRIDE
from fsjax.pipeline.extractor import Extractor
from fsjax.pipeline.recipe import Recipe
from fsjax.recipes.task_inference import TaskEvidence
from fsjax.scoring.whole import WholeImage

UNTRAINED = Schedule(**Memory.SCHEDULE)
# Up to this side, a defect changes the whole image, and patches add only noise to its score.
MAX_SMALL_IMAGE_SIZE = 48
# A frame of this side is seen at an effort's `side`, and one under the least is enlarged to it.
REFERENCE_IMAGE_SIZE, MIN_IMAGE_SIZE = 448, 256
MAX_WORKING_PIXELS = 4096**2
# A bank has room for this many whole frames, within the effort's capacity and this multiple of it.
BANK_FRAME_COUNT, MAX_BANK_GROWTH = 6, 2
# The side of the smallest plain defect that is found, in working pixels.
MIN_DEFECT_SIZE = 12
DINOV2_DEPTH = 12


class Effort(NamedTuple):
    side: int  # The side of a square with as many pixels as the convolutional network sees.
    growth: float  # The power of the frame's size that the side grows as.
    coarse_side: int  # The same for DINOv2, at any size of frame.
    capacity: int  # Patches in a bank.


EFFORTS = {
    "fast": Effort(288, 0.25, 210, 4096),
    "default": Effort(448, 0.5, 280, 7168),
    "thorough": Effort(560, 0.6, 448, 24576),
}


def compute_working_size(
    height: int, width: int, effort: str, resolution: int | None
) -> tuple[int, int]:
    """Returns a size in the frame's aspect ratio. `resolution` is its longer side."""
    selected, frame_side = EFFORTS[effort], math.sqrt(height * width)
    side = min(
        selected.side * max(frame_side / REFERENCE_IMAGE_SIZE, 1) ** selected.growth,
        max(frame_side, MIN_IMAGE_SIZE) * max(selected.side / REFERENCE_IMAGE_SIZE, 1),
        math.sqrt(MAX_WORKING_PIXELS),
    )
    side = frame_side * resolution / max(height, width) if resolution else side
    if side**2 > MAX_WORKING_PIXELS * 1.01:
        raise InputError(
            f"resolution {resolution} makes frames of more than {MAX_WORKING_PIXELS:,} pixels"
        )
    rows, columns = (
        max(2, round(length * side / frame_side / STRIDE)) for length in (height, width)
    )
    return STRIDE * rows, STRIDE * columns


def build_defect_recipe(
    modality: ImageModality,
    count: int,
    effort: str,
    features: Extractor,
    evidence: TaskEvidence | None,
) -> Recipe:
    """Returns the recipe that judges patches.

    With `evidence` from the normal photos, it judges the whole images too.
    """
    assert modality.original is not None
    selected, size = EFFORTS[effort], (modality.height, modality.width)
    rows, columns = (side // STRIDE for side in size)
    fine_capacity = np.clip(
        BANK_FRAME_COUNT * rows * columns, selected.capacity, MAX_BANK_GROWTH * selected.capacity
    )
    capacities = {"coarse_capacity": selected.capacity, "fine_capacity": int(fine_capacity)}
    method = InspectionMemory.from_mapping({"dtype": features.dtype, **capacities})
    if evidence is not None:
        *stages, frame_faults = method.post_processors
        stages.append(WholeImage(whole_margin=evidence.whole_margin))
        if evidence.shows_one_part:
            stages.append(frame_faults)
        else:  # Varied photos have no usual pose or light, and what they depict matters more.
            features = features.replace(layers=DINOV2_DEPTH)
        method = method.replace(post_processors=tuple(stages))
    adapted = method.adapt(modality.example_shape, selected.coarse_side)
    smallest = math.ceil(MIN_DEFECT_SIZE * max(np.divide(modality.original, size)))
    description = (
        f"defects{' and whole images' * (evidence is not None)}, against "
        f"{_describe_examples(count, features)}, at a resolution of "
        f"{size[1]}x{size[0]}, which shows plain defects from about {smallest} px"
    )
    if features.backbone:
        description += f", on {_name_networks(features)}"
    if modality.products:
        description += f", with a calibration for each of {', '.join(modality.products)}"
    features = features.replace(**InspectionMemory.FEATURES | {"size": selected.coarse_side})
    return Recipe(description, adapted, UNTRAINED, features)


def build_object_recipe(side: int, grey: bool, count: int, features: Extractor) -> Recipe:
    """Returns the recipe for `count` images that have been resized to `side`."""
    features = features.replace(**PatchMemory.FEATURES)
    if features.backbone:
        features = features.replace(
            name="backbone", fine_backbone="", size=_get_image_size(features, side)
        )
    elif side > MAX_SMALL_IMAGE_SIZE:
        features = features.replace(size=side)
    elif grey:
        features = features.replace(name="vgg3+dinov2", size=168)
    description = (
        f"objects, by ridge distance to {_describe_examples(count, features)}, on "
        f"{_name_networks(features) or features.name} at {features.size} px"
    )
    method = PatchMemory.from_mapping(
        {"dtype": features.dtype, "patch_weight": 0.0, "patch_capacity": 16384}
    )
    return Recipe(description, method, UNTRAINED, features)


def _get_image_size(features: Extractor, side: int) -> int:
    """The backbone's own, unless `resolution` has set another side."""
    from fsjax.networks.backbones.registry import parse_description  # Flax is slow to import.

    description, default = parse_description(features.backbone), PatchMemory.FEATURES["size"]
    if side > MAX_SMALL_IMAGE_SIZE and side != default:
        return side
    return description.image_size if description else default


def _name_networks(features: Extractor) -> str:
    from fsjax.networks.backbones.registry import get_display_name

    return " and ".join(
        map(get_display_name, filter(None, [features.backbone, features.fine_backbone]))
    )


def _describe_examples(count: int, features: Extractor) -> str:
    views = {"rotations": features.rotations, "mirror images": features.flips}
    return " and their ".join([f"{count:,} images", *(name for name, on in views.items() if on)])
