"""The least that a PyTorch user would write in place of `train.py`, `fsjax fit` or `fsjax score`.

It unpickles only what the benchmark has just written to its own temporary directory.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

from benchmarks.throughput.timing import build_peer
from benchmarks.throughput.workloads import Workload


def read(path):
    if path.is_dir():
        from PIL import Image

        return np.stack([Image.open(file) for file in sorted(path.iterdir())])
    return np.loadtxt(path, np.float32, delimiter=",", skiprows=1)


def main(stored, command, data, out):
    stored, data, out = pickle.loads(Path(stored).read_bytes()), Path(data), Path(out)
    if command == "score":
        np.savetxt(out, stored.decision_function(read(data)))
        return
    model = build_peer(Workload(**stored[0]), "PyTorch", stored[1])
    if command == "fit":
        model.fit(read(data))
        out.write_bytes(pickle.dumps(model))
        return
    arrays = dict(np.load(data))
    for label in np.unique(arrays["y_train"]):
        model.fit(arrays["x_train"][arrays["y_train"] == label])
        np.save(out / f"{label}.npy", model.decision_function(arrays["x_test"]))
        (out / f"{label}.model").write_bytes(pickle.dumps(model.state))


if __name__ == "__main__":
    main(*sys.argv[1:])
