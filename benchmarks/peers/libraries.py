"""Other libraries' detectors, set as near to our work as they allow. Their scores differ."""

import numpy as np


class DeepOD:
    """Its NeuTraL, with our layer widths, batch and epochs."""

    def __init__(self, spec):
        import torch
        from deepod.models import NeuTraL

        self.model = NeuTraL(
            epochs=spec["schedule"]["epochs"],
            batch_size=spec["schedule"]["batch_size"],
            hidden_dims="64,64,64,64",
            rep_dim=32,
            trans_hidden_dims=100,
            act="ReLU",
            device="cuda" if torch.cuda.is_available() else "cpu",
            verbose=0,
        )
        self.decision_function = self.model.decision_function

    def fit(self, rows):
        self.model.fit(rows)
        return self


class PyOD:
    """Its KNN at its defaults, as in the table of accuracy. It has no ridge distance."""

    def __init__(self, spec):
        from pyod.models.knn import KNN

        self.model = KNN(n_jobs=-1)
        self.fit, self.decision_function = self.model.fit, self.model.decision_function


class Anomalib:
    """Drives a model as anomalib's engine does, without its trainer's overheads."""

    def __init__(self, name, **options):
        import anomalib.models
        import torch

        torch.manual_seed(0)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        unused = {"visualizer": False, "evaluator": False, "post_processor": False}
        self.module = getattr(anomalib.models, name)(**unused, **options)
        self.module.to(self.device)

    def iterate_outputs(self, images):
        """Images are paths, or arrays of bytes."""
        import torch
        from anomalib.data.utils import read_image

        def read(image):
            if isinstance(image, np.ndarray):
                return torch.tensor(image).permute(2, 0, 1) / 255
            return read_image(image, as_tensor=True)

        transform = self.module.pre_processor.transform
        with torch.no_grad():
            return [
                self.module.model(
                    torch.stack([transform(read(x)) for x in images[first : first + 8]]).to(
                        self.device
                    )
                )
                for first in range(0, len(images), 8)
            ]

    def fit(self, images):
        self.module.model.train()
        self.iterate_outputs(images)
        self.module.fit()
        self.module.model.eval()
        return self

    def decision_function(self, images):
        outputs = self.iterate_outputs(images)
        self.maps = np.concatenate([one.anomaly_map.squeeze(1).cpu() for one in outputs])
        return np.concatenate([one.pred_score.flatten().cpu() for one in outputs])

    def explain(self, images):
        return self.maps
