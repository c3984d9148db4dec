"""`Detector(window="auto")` on real logs, after the fact and live, beside three peers.

Figures are means over the families of logs, with no point adjustment. Each peer's threshold is the
95th percentile of its scores on the last fifth of the normal rows, when fitted on the rest.
"""

import numpy as np
import pandas as pd
from scipy import ndimage
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest

import fsjax
from benchmarks import common
from fsjax.evaluation.metrics import compute_metrics
from fsjax.modalities.log.events import find_flagged_intervals

# False alarms count the rows at least this far from any label.
CLEAR = 100
PEER_WINDOW, VUS_WINDOW = 32, 100
# Where a model has no live events, flagged rows are one event up to this gap, as ours mostly are.
PEER_EVENT_GAP = 128
FIGURES = ("AUC", "AP", "VUS-PR", "False alarms", "All unlabelled rows")


class Ours:
    def __init__(self, estimator, live=False):
        self.estimator, self.live = estimator, live

    def fit(self, normal):
        self.threshold = self.estimator.fit(normal).threshold()

    def score(self, rows):
        if self.live:
            scores = (monitor := self.estimator.monitor()).update(rows)["score"].to_numpy()
            self.events = monitor.events.drop_duplicates("event", keep="last")
            opened = self.events["status"] != "closed"  # These last to the end.
            self.events.loc[opened, "end"] = len(rows)
            return scores
        return self.estimator.decision_function(rows)


class Peer:
    """`fitted(normal)` returns a function from standardised rows to a score for each window."""

    def __init__(self, fitted):
        self.fitted = fitted

    def fit(self, normal):
        self.centre, self.scale = normal.mean(), normal.std().replace(0, 1)
        x, split = self.standardize(normal), len(normal) * 4 // 5
        self.threshold = np.quantile(self.fitted(x[:split])(x[split:]), 0.95)
        self.scorer = self.fitted(x)

    def standardize(self, rows):
        return ((rows - self.centre) / self.scale).to_numpy()

    def score(self, rows):
        margins = PEER_WINDOW // 2, (PEER_WINDOW - 1) // 2
        return np.pad(self.scorer(self.standardize(rows)), margins, "edge")


def extract_windows(x):
    found = np.lib.stride_tricks.sliding_window_view(np.float32(x), PEER_WINDOW, 0)
    return found.reshape(len(found), -1)


def fit_matrix_profile(normal):
    """Each window's distance from the normal ones, summed over the channels that vary."""
    import stumpy

    def profile(x, channel):
        return stumpy.stump(x[:, channel], PEER_WINDOW, normal[:, channel], False).P_

    return lambda x: sum(profile(x, c) for c in np.flatnonzero(np.ptp(normal, axis=0)))


def fit_principal_components(normal):
    pca = PCA(16, random_state=0).fit(extract_windows(normal))
    return lambda x: np.square(
        pca.inverse_transform(pca.transform(w := extract_windows(x))) - w
    ).sum(1)


def fit_isolation_forest(normal):
    forest = IsolationForest(random_state=0).fit(extract_windows(normal))
    return lambda x: -forest.score_samples(extract_windows(x))


MODELS = {
    "auto": lambda: Ours(fsjax.Detector(window="auto")),
    "live": lambda: Ours(fsjax.Detector(window="auto"), live=True),
    "window=32": lambda: Ours(fsjax.Detector(window=32)),
    "STUMPY": lambda: Peer(fit_matrix_profile),
    "PCA": lambda: Peer(fit_principal_components),
    "IForest": lambda: Peer(fit_isolation_forest),
}


def compute_volume_under_surface(scores, labels):
    from TSB_AD.evaluation.basic_metrics import generate_curve

    return generate_curve(labels.astype(int), scores, VUS_WINDOW, "opt", 100)[-1]


def measure_model(model, path, volume):
    log = pd.read_csv(path)
    training, rows = log["part"] == "train", log.drop(columns=["part", "label"])
    labels = log["label"][~training].to_numpy(bool)
    fitting, _ = common.time_call(model.fit, rows[training])
    model.score(rows[~training][:4096])  # Compiles.
    scoring, scores = common.time_call(model.score, rows[~training])
    flagged, ranking = scores > model.threshold, compute_metrics(scores, labels)
    events = [flagged[span] for (span,) in ndimage.find_objects(ndimage.label(labels)[0])]
    is_clear = ~ndimage.maximum_filter1d(labels, 2 * CLEAR - 1)
    spans = [(one[0], one[-1] + 1) for one in find_flagged_intervals(flagged, PEER_EVENT_GAP)]
    if getattr(model, "live", False):
        spans = zip(model.events["start"] - 1, model.events["end"], strict=True)
    return {
        "found": sum(event.any() for event in events),
        "labeled": len(events),
        "false events": sum(is_clear[start:stop].all() for start, stop in spans),
        "clear rows": is_clear.sum(),
        "All unlabelled rows": flagged[~labels].mean(),
        "family": path.parent.name,
        "AUC": ranking["auc"],
        "AP": ranking["ap"],
        "VUS-PR": compute_volume_under_surface(scores, labels) if volume else np.nan,
        "False alarms": flagged[is_clear].mean(),
        "delays": [event.argmax() for event in events if event.any()],
        "fitting": fitting,
        "scoring": scoring,
        "rows": len(scores),
    }


def main() -> None:
    parser = common.build_parser(__doc__, list(MODELS))
    parser.add_argument("--no-vus", action="store_true", help="it needs TSB-AD, and is slow")
    options = parser.parse_args()
    paths = sorted(options.data.glob("logs/*/*.csv.gz"))
    common.print_header(
        "Model",
        "Logs",
        "Events found",
        "False events in 10,000 rows",
        *FIGURES,
        "Median delay, rows",
        "Fit, s",
        "Rows/s",
    )
    for name in options.only:
        found = pd.DataFrame(
            [measure_model(MODELS[name](), path, not options.no_vus) for path in paths]
        )
        for title, subset in [*found.groupby("family"), ("all", found)]:
            means = subset.groupby("family")[list(FIGURES)].mean().mean()
            rate, delays = subset["rows"].sum() / subset["scoring"].sum(), subset["delays"].sum()
            figures = (f"{100 * mean:.1f}" for mean in means)
            totals = subset[["found", "labeled", "false events", "clear rows"]].sum()
            counted = (
                f"{totals['found']} of {totals['labeled']}",
                f"{1e4 * totals['false events'] / totals['clear rows']:.1f}",
            )
            common.show(
                name,
                title,
                *counted,
                *figures,
                np.median(delays),
                subset["fitting"].mean(),
                f"{rate:,.0f}",
            )


if __name__ == "__main__":
    main()
