"""The best recipe that we know for each kind of data."""

import copy
import dataclasses
from typing import Any, ClassVar, Self, cast

import numpy as np
from msgspec import structs

from fsjax.calibration.conformal import count_required_examples
from fsjax.errors import InputError
from fsjax.hyperparameters import validate_field
from fsjax.methods.memory import MAX_REFERENCES, Memory, ScaleMemory, SeriesMemory, TableMemory
from fsjax.modalities.base import Modality, Options
from fsjax.modalities.log import windows
from fsjax.modalities.log.modality import LogModality
from fsjax.modalities.table.modality import TableModality
from fsjax.modalities.table.relational import RelationalModality
from fsjax.networks.grids import PATCH, STRIDE, WIDTH
from fsjax.pipeline.extractor import Extractor
from fsjax.pipeline.recipe import Recipe
from fsjax.recipes import image
from fsjax.recipes.base import Preset
from fsjax.recipes.task_inference import TaskEvidence, infer_task
from fsjax.relations.logs import add_dependencies
from fsjax.relations.tables import add_relations
from fsjax.scoring.layouts import RelationLayout
from fsjax.scoring.vectors import VectorScorer

TASKS = ("auto", "defects", "objects")
# For what is not an image: the method, what it measures, and the most examples that it keeps.
MEMORIES = {
    "table": (
        Memory(scorer=VectorScorer(neighbours=16, isolation=1.0)),
        "standardised columns",
        MAX_REFERENCES,
    ),
    "series": (SeriesMemory(), "outline, distribution, roughness and correlations", 4096),
}
# The most rows of a log that are kept, and about the most values in their descriptions.
LOG_REFERENCES, LOG_VALUES = 2048, 1 << 21
# The size of the features of all the photos that a fit holds at once.
POOL_BYTES = 1 << 29


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class DetectorPreset(Preset):
    ESTIMATOR: ClassVar[str] = "Detector"
    CALIBRATES_PRODUCTS: ClassVar[bool] = True
    # This is set only on the copy that `_resolve_auto_options` returns for one fit, if that fit
    # judges whole images too. It has no annotation, so it is not a parameter.
    _whole_image_evidence = cast(TaskEvidence | None, None)

    folds: int = 30
    weights: str = Extractor.weights
    dtype: str = Extractor.dtype
    task: str = "auto"
    effort: str = "default"
    resolution: int | None = None
    turns: bool | None = None
    flips: bool = False
    region: Any = None
    backbone: Any = None

    def _adjust_options(self, options: Options) -> Options:
        validate_field("task", self.task, str, choices=TASKS)
        validate_field("effort", self.effort, str, choices=tuple(image.EFFORTS))
        if self.resolution is not None:
            validate_field("resolution", self.resolution, int, minimum=4 * PATCH, maximum=16384)
        return dataclasses.replace(
            options, scales=True, region=self.region, rotates=bool(self.turns)
        )

    def _get_image_size(self, height: int, width: int) -> tuple[int, int]:
        return height, width  # Until the task is settled.

    def _resolve_auto_options(self, modality: Any) -> tuple[Self, Modality]:
        if modality.kind != "images":
            for name in ("resolution", "region", "backbone"):
                if getattr(self, name) is not None:
                    raise InputError(f"{name} is for images, and this is {modality.source.noun}")
            return self, modality
        resolved, size = copy.copy(self), modality.original
        resolved.backbone = self.backbone and _describe_backbones(self.backbone)
        small = (
            max(size) <= image.MAX_SMALL_IMAGE_SIZE and self.region is None and not self.resolution
        )
        if self.task == "auto":
            resolved.task = "objects" if small else "defects"
        judges_both = self.task == "auto" and not small
        undecided = judges_both or (resolved.task == "defects" and self.turns is None)
        seen = infer_task(modality, str(self.weights), self.dtype) if undecided else TaskEvidence()
        resolved._whole_image_evidence = seen if judges_both else None
        if self.turns is None:
            # A region stays where it is. Varied photos are as unlike each other at any angle.
            may_turn = resolved.task == "defects" and self.region is None
            is_varied = judges_both and seen.is_too_varied_to_rotate
            resolved.turns = may_turn and seen.turns and not is_varied
        if resolved.task == "defects":
            size = image.compute_working_size(size[0], size[1], self.effort, self.resolution)
        elif not small:
            size = (PATCH * min(round((self.resolution or 224) / PATCH), 74),) * 2
        products = modality.products if resolved.task == "defects" else []
        return resolved, structs.replace(modality, height=size[0], width=size[1], products=products)

    def _add_relations(self, modality: Modality, source: Any, auditing: bool) -> Modality:
        if isinstance(modality, LogModality):
            return add_dependencies(modality, source, self.seed)
        if type(modality) is not TableModality or not (auditing or self.folds >= 2):
            return modality
        return add_relations(modality, source, self.seed, checks_keys=auditing)

    def _keep_references(self, modality: Any, source: Any, indices: np.ndarray) -> Modality:
        has_outlines = modality.kind == "images" and self.task != "objects"
        return modality.keep_reference_images(source, indices) if has_outlines else modality

    def _get_max_examples(self, modality: Modality) -> int:
        if isinstance(modality, LogModality):
            return int(np.clip(LOG_VALUES / np.prod(modality.example_shape), 512, LOG_REFERENCES))
        if modality.kind in MEMORIES:
            return MEMORIES[modality.kind][2]
        return min(
            1024 if self.task == "objects" else 256, self._get_max_calibration_examples(modality)
        )

    def _get_max_calibration_examples(self, modality: Any) -> int:
        if isinstance(modality, LogModality):
            return self._get_max_examples(modality)
        if modality.kind in MEMORIES:
            return super()._get_max_calibration_examples(modality)
        coarse = image.EFFORTS[self.effort].coarse_side ** 2 / PATCH**2
        cells = modality.height * modality.width / STRIDE**2
        cells = cells + coarse if self.task == "defects" else max(cells, 256)
        views = len(self._build_features().get_view_indices(np.arange(1)))
        return int(np.clip(POOL_BYTES / (2 * WIDTH * cells * views), 1, 1024))

    def _build_recipe(self, modality: Any, count: int) -> Recipe:
        if isinstance(modality, LogModality):
            lengths = ", ".join(
                f"{length:,}" for length in windows.get_window_lengths(modality.window)
            )
            description = f"distance to {count:,} rows, and to their windows of {lengths} rows"
            return Recipe(description, ScaleMemory(), image.UNTRAINED)
        if modality.kind in MEMORIES:
            method, what, _ = MEMORIES[modality.kind]
            description = f"ridge distance to {count:,} examples, on {what}"
            if isinstance(modality, RelationalModality):
                method = TableMemory(
                    layout=RelationLayout(len(modality.relations)), scorer=method.scorer
                )
                description += f", and relations between them ({len(modality.relations)})"
            return Recipe(description, method, image.UNTRAINED)
        if self.task == "defects":
            # Jitter serves the threshold. With too few photos for one, it would only cost accuracy.
            has_verdicts = self.folds >= 2 and count >= count_required_examples(
                self.false_alarm_rate
            )
            features = self._build_features().replace(jitter=has_verdicts)
            return image.build_defect_recipe(
                modality, count, self.effort, features, self._whole_image_evidence
            )
        return image.build_object_recipe(
            modality.height, modality.grey, count, self._build_features()
        )

    def _adapt_for_audit(self, recipe: Recipe) -> Recipe:
        """Isolation counts for more, as a cluster of anomalies is likelier."""
        method = recipe.method
        if method.to_mapping().get("isolation"):
            method = method.configure({"isolation": 2.0})
        features = recipe.features.replace(jitter=False)
        return super()._adapt_for_audit(
            dataclasses.replace(recipe, method=method, features=features)
        )

    def _build_features(self) -> Extractor:
        views = {"rotations": bool(self.turns), "flips": bool(self.flips)}
        backbones = dict(zip(("backbone", "fine_backbone"), self.backbone or (), strict=False))
        return Extractor(weights=str(self.weights), dtype=self.dtype).replace(**views, **backbones)


def _describe_backbones(backbone: Any) -> list[str]:
    """Takes one backbone, or a list of the coarse grid's and the fine grid's."""
    from fsjax.networks.checkpoints import import_backbone  # Flax is slow to import.

    names = backbone if type(backbone) in (list, tuple) else [backbone]
    if len(names) > 2 or any(isinstance(name, str) and name in ("vgg3", "none") for name in names):
        raise InputError(f"backbone is {backbone!r}; expected one or two that have patches")
    return list(map(import_backbone, names))
