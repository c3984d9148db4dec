"""The defects of inspected images, from the maps that came with their scores."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fsjax.errors import InputError
from fsjax.modalities.image import segmentation
from fsjax.modalities.image.modality import ImageModality
from fsjax.modalities.image.segmentation import Defect
from fsjax.pipeline.model import Model
from fsjax.reporting.score_table import (
    ScoreTable,
    concatenate_tables,
    iterate_score_tables,
    to_frame,
)


class SegmentedImage(NamedTuple):
    id: Any
    defects: list[Defect]  # At least one if the image was flagged, and none if it passed.
    mask: np.ndarray


def require_images(model: Model, rate: float) -> None:
    if not isinstance(model.modality, ImageModality):
        noun = model.modality.source.noun
        raise InputError(f"regions and masks are for images, and the model was fitted on {noun}")
    model.get_threshold(rate)


def segment_images(model: Model, source: Any, part: ScoreTable) -> Iterator[SegmentedImage]:
    """Yields the defects of each readable image in the part."""
    assert isinstance(model.modality, ImageModality)
    rows = zip(*part.table.select(["id", "is_anomaly"]).to_pydict().values(), strict=True)
    for index, ((name, flagged), grid) in enumerate(
        zip(rows, part.explanations, strict=True), part.first
    ):
        if flagged:
            yield SegmentedImage(
                name, *model.modality.segment_defects(grid, source.get_size(index))
            )
        elif flagged is not None:
            yield SegmentedImage(name, [], np.zeros(source.get_size(index), bool))


def build_inspection_table(model: Model, source: Any, rate: float) -> pd.DataFrame:
    """Returns the score table with each image's anomaly map and regions, from one pass."""
    require_images(model, rate)
    assert isinstance(model.modality, ImageModality)
    parts = list(iterate_score_tables(model, source, model.get_threshold(rate), explain=True))
    frame = to_frame(concatenate_tables(parts))
    maps, regions = np.empty((2, len(frame)), object)
    for index, grid in enumerate(grid for part in parts for grid in part.explanations):
        if pd.notna(flagged := frame["is_anomaly"].iloc[index]):
            maps[index] = model.modality.framing.place_heatmap(grid, *source.get_size(index))
            defects = segmentation.segment_defects(maps[index])[0] if flagged else []
            regions[index] = [defect._asdict() for defect in defects]
    return frame.assign(anomaly_map=maps, regions=regions)


def build_region_table(defects: Iterable[tuple[Any, Defect]]) -> pd.DataFrame:
    """Returns a row for each pair of an image's id and a defect."""
    frame = pd.DataFrame([(name, *one) for name, one in defects], columns=["id", *Defect._fields])
    return frame.astype(Defect.__annotations__)
