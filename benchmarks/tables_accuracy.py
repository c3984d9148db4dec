"""Mean AUC over the ADBench sets beside PyOD: from clean or contaminated rows, and as an audit."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.preprocessing import StandardScaler

import fsjax
from benchmarks import common
from fsjax.datasets import sources
from fsjax.evaluation.metrics import compute_auc, compute_metrics

MOST_TRAINING, MOST_TESTED = 10_000, 20_000
CONTAMINATION, KNOWN_ANOMALY_COUNT = 0.05, 20
# DeepOD's 100 epochs would take hours on the large sets, so they get fewer.
DEEPOD_STEPS = 1000
NAMES = ("Detector", "NeuTraLAD", "KNN", "IForest", "ECOD", "DeepOD")
PROTOCOLS = ("clean", "contaminated", "audit")


def build_model(name, rows):
    if hasattr(fsjax, name):
        return getattr(fsjax, name)()
    if name == "DeepOD":
        from deepod.models import NeuTraL

        epochs = int(np.clip(DEEPOD_STEPS * 64 // rows, 1, 100))
        return NeuTraL(epochs=epochs, device="cpu", verbose=0)
    from pyod.models import ecod, iforest, knn

    return {"KNN": knn.KNN(), "IForest": iforest.IForest(random_state=0), "ECOD": ecod.ECOD()}[name]


def split(anomalous, protocol):
    """The rows to fit on and those to test. Contamination takes at most half of the anomalies."""
    random = np.random.default_rng(0)
    if protocol == "audit":
        return (random.permutation(len(anomalous))[:MOST_TESTED],) * 2
    normal, anomalies = random.permutation(np.flatnonzero(~anomalous)), np.flatnonzero(anomalous)
    train, rest = np.split(normal, [len(normal) // 2])
    train = train[:MOST_TRAINING]
    if protocol == "contaminated":
        count = min(len(anomalies) // 2, int(len(train) * CONTAMINATION / (1 - CONTAMINATION)))
        mixed_in, anomalies = np.split(random.permutation(anomalies), [count])
        train = random.permutation(np.r_[train, mixed_in])
    return train, random.permutation(np.r_[rest, anomalies])[:MOST_TESTED]


def compute_scores(name, fitted, tested, protocol):
    model, ours = build_model(name, len(fitted)), hasattr(fsjax, name)
    if not ours:  # The peers expect standardised columns. Ours take the table as it is.
        fitted, tested = map(StandardScaler().fit(fitted).transform, (fitted, tested))
    if ours and protocol == "audit":
        return model.audit(fitted)["score"].to_numpy()
    model.fit(fitted)
    return model.decision_scores_ if protocol == "audit" else model.decision_function(tested)


def compare_with_known_anomalies(paths):
    """Prints average precisions, with up to half of a set's anomalies given to the fit."""
    common.print_header(
        "Known anomalies", "Detector without", "Detector", "Random forest", "False alarms"
    )
    table = []
    for path in paths:
        dataset = sources.load(str(path))
        x, y, (train, test) = dataset.x_train, dataset.anomalous, split(dataset.anomalous, "clean")
        known = test[y[test]][: min(KNOWN_ANOMALY_COUNT, y[test].sum() // 2)]
        test, labeled = np.setdiff1d(test, known), np.r_[train, known]
        detector = fsjax.Detector().fit(x[train], anomalies=x[known])
        forest = RandomForestClassifier(random_state=0).fit(x[labeled], y[labeled])
        scores = (
            fsjax.Detector().fit(x[train]).decision_function(x[test]),
            detector.decision_function(x[test]),
            forest.predict_proba(x[test])[:, 1],
        )
        false_alarms = (scores[1] > detector.threshold())[~y[test]].mean()
        table.append([*(compute_metrics(each, y[test])["ap"] for each in scores), false_alarms])
        common.show(path.stem, *(f"{100 * value:.1f}" for value in table[-1]))
    common.show("mean", *(f"{100 * value:.1f}" for value in np.mean(table, 0)))


def main() -> None:
    parser = common.build_parser(__doc__, NAMES)
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=PROTOCOLS)
    parser.add_argument("--known-anomalies", action="store_true", help="beside a random forest")
    options = parser.parse_args()
    paths = sorted((options.data / "adbench").glob("*.npz"))
    if options.known_anomalies:
        return compare_with_known_anomalies(paths)
    for protocol in options.protocols:
        common.print_header(protocol.capitalize(), *options.only)
        table = []
        for path in paths:
            dataset = sources.load(str(path))
            x, (train, test) = dataset.x_train, split(dataset.anomalous, protocol)
            found = (compute_scores(name, x[train], x[test], protocol) for name in options.only)
            table.append([100 * compute_auc(each, dataset.anomalous[test]) for each in found])
            common.show(path.stem, *(f"{value:.1f}" for value in table[-1]))
        common.show("mean", *(f"{value:.2f}" for value in np.mean(table, 0)))


if __name__ == "__main__":
    main()
