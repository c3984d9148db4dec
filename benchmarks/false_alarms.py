"""The share of unseen normal examples that `predict` flags at its default rate, over 20 draws."""

import itertools

import numpy as np
from scipy import ndimage, signal

import fsjax
from benchmarks import common
from fsjax.datasets import sources
from fsjax.io import images

# By kind: the estimators that take it, and how many examples to fit on and to test.
KINDS = {
    "table": (("Detector", "NeuTraLAD"), 1000, 1000),
    "series": (("Detector", "NeuTraLAD"), 30, 100),
    "images": (("Detector", "FewSOME"), 30, 50),
    "photos": (("Detector",), 20, 15),
}


def load_normal_pools(kind, data):
    """Sets of normal examples, which the draws take in turn."""
    if kind == "table":
        tables = [sources.load(str(path)) for path in sorted((data / "adbench").glob("*.npz"))]
        return [t.x_train[~t.anomalous] for t in tables if (~t.anomalous).sum() >= 2000]
    if kind == "photos":
        found = (
            list(map(images.find, one.glob("*/good"))) for one in sorted(data.glob("industrial/*/"))
        )
        pools = (np.array(sorted(itertools.chain(*directories))) for directories in found)
        return [pool for pool in pools if len(pool) >= 30]
    fashion = common.list_small_image_sources(data)["fashion_mnist"]
    dataset = common.load_arrays(fashion if kind == "images" else data / "uea/RacketSports")
    x, y = np.concatenate([dataset.x_train, dataset.x_test]), np.r_[dataset.y_train, dataset.y_test]
    return [x[y == label] for label in range(len(dataset.classes))]


def clean(pool, fitted, tested, random):
    return pool[:fitted], pool[fitted : fitted + tested]


def repeated(pool, fitted, tested, random):
    """Each two or three times, in any order, and in every other draw with a little noise."""
    copies = np.repeat(pool[:fitted], random.integers(2, 4), 0)
    if random.random() < 0.5:
        noisy = copies + 0.01 * pool.std(0) * random.normal(size=copies.shape)
        copies = noisy.clip(pool.min(0), pool.max(0)).astype(pool.dtype)
    return random.permutation(copies), pool[fitted : fitted + tested]


def ordered(pool, fitted, tested, random):
    """Rows of a slow random process, or a video in which each object drifts for four frames."""
    if pool.ndim == 2:
        noise = random.normal(size=(500 + fitted + 10 * tested, min(pool.shape[1], 30)))
        rows = signal.lfilter([1], [1, -random.choice([0.8, 0.9, 0.97])], noise, axis=0)[500:]
        return rows[:fitted], rows[fitted::10]

    def frames(image):
        velocity = random.normal(0, 0.2, 2)
        return [ndimage.shift(image, (*velocity * time, 0), order=1) for time in range(1, 5)]

    video = np.array([frames(image) for image in pool[: fitted + tested]])
    return np.concatenate(video[:fitted]), video[
        np.arange(fitted, len(video)), random.integers(4, size=tested)
    ]


ARRANGEMENTS = {
    "table": (clean, repeated, ordered),
    "series": (clean, repeated),
    "images": (clean, repeated, ordered),
    "photos": (clean,),
}


def main() -> None:
    cases = [f"{kind}:{name}" for kind, (names, _, _) in KINDS.items() for name in names]
    parser = common.build_parser(__doc__, cases)
    parser.add_argument("--draws", type=int, default=20)
    options = parser.parse_args()
    common.print_header(
        "Data", "Estimator", "Normal data", "False alarms, %", "Standard error", "Set aside, %"
    )
    for kind, name in (case.split(":") for case in options.only):
        pools, (_, fitted, tested) = load_normal_pools(kind, options.data), KINDS[kind]
        for arranged in ARRANGEMENTS[kind]:
            rates, aside = [], []
            for draw in range(options.draws):
                random = np.random.default_rng(draw)
                normal, new = arranged(
                    random.permutation(pools[draw % len(pools)]), fitted, tested, random
                )
                normal, new = (x.tolist() if x.dtype == object else x for x in (normal, new))
                estimator = getattr(fsjax, name)(seed=draw).fit(normal)
                rates.append(100 * estimator.predict(new).mean())
                aside.append(100 * len(estimator.suspects_) / len(normal))
            figures = np.mean(rates), np.std(rates, ddof=1) / len(rates) ** 0.5, np.mean(aside)
            common.show(kind, name, arranged.__name__, *(f"{x:.1f}" for x in figures))


if __name__ == "__main__":
    main()
