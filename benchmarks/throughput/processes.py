"""Times `train.py` and the command line as whole processes, beside a script that uses the peer."""

import dataclasses
import importlib.util
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks import common
from benchmarks.throughput.timing import Timing

CONFIG = """
from fsjax.config import defaults

def get_config():
    config = defaults({name!r})
    config.seeds = (0,)
    config.model.update({method!r})
    config.train.update({schedule!r})
    return config
"""
# The same job: standardise, fit or score, and write the model or the scores with their verdicts.
PYOD = """
import pickle, sys, pandas as pd
from pyod.models.knn import KNN
from sklearn.preprocessing import StandardScaler
command, x, model = sys.argv[1], pd.read_csv(sys.argv[2]).to_numpy(), sys.argv[3]
if command == "fit":
    scaler = StandardScaler().fit(x)
    pickle.dump((scaler, KNN(n_jobs=-1).fit(scaler.transform(x))), open(model, "wb"))
else:
    scaler, knn = pickle.load(open(model, "rb"))
    scores = knn.decision_function(scaler.transform(x))
    pd.DataFrame({"score": scores, "flag": scores > knn.threshold_}).to_csv(model + ".csv")
"""
PEER = "-m", "benchmarks.throughput.peer_script"


def time_process(arguments, repeats):
    """`arguments` gives those of a process, for an empty directory that it may write in."""
    measured = []
    for _ in range(1 + repeats):
        with tempfile.TemporaryDirectory() as empty:
            measured.append(common.time_process(*map(str, arguments(empty))))
    return Timing(measured[0][0], *min(measured[1:]))


def add_import_time(timing, module, options):
    """Notes the share of a process that passes before it can begin."""
    if options.full:
        seconds, _ = common.time_process(
            "-c", f"import gc; gc.disable(); import {module}; gc.freeze()"
        )
        timing.profile = f"imports {100 * seconds / timing.warm:.0f}"
    return timing


def compare(workload, spec, options, directory):
    """Yields a row's name, our timing, and each peer's."""
    if workload.processes:
        directory = Path(tempfile.mkdtemp(dir=directory))
        common.use_compilation_cache(directory / "xla")  # An empty one, for the cold start.
        (directory / "spec").write_bytes(pickle.dumps((dataclasses.asdict(workload), spec)))
        yield from (time_experiment if workload.trains else time_command_line)(
            workload, spec, options, directory
        )


def time_experiment(workload, spec, options, directory):
    models, fitted, scored = (
        options.population,
        workload.fitted[0],
        workload.get_scored_counts(options.sizes)[-1],
    )
    data, config = directory / "data.npz", directory / "config.py"
    train, test = workload.examples(models * fitted), workload.examples(scored, 1)
    labels = {"y_train": np.arange(len(train)) % models, "y_test": np.arange(scored) % models}
    np.savez(data, x_train=train, x_test=test, **labels)
    config.write_text(CONFIG.format(**spec))
    command = "train.py", f"--config={config}", f"--config.data.source={data}"
    ours = time_process(lambda empty: (*command, f"--workdir={empty}"), options.repeats)
    ours = add_import_time(ours, "fsjax.experiment, orbax.checkpoint", options)
    theirs = time_process(
        lambda empty: (*PEER, directory / "spec", "table", data, empty), options.repeats
    )
    yield f"train.py: {models} x (fit {fitted:,}, score {scored:,})", ours, {"PyTorch": theirs}


def time_command_line(workload, spec, options, directory):
    fitted, scored = workload.fitted[1], workload.get_scored_counts(options.sizes)[-1]
    normal = saved(workload.examples(fitted), directory / "normal")
    new = saved(workload.examples(scored, 1), directory / "new")
    model, peer, out = directory / "model", directory / "peer", directory / "scores.csv"
    weights = "--weights", options.weights[workload.estimator]
    photos = ("--task=defects", "--no-turns") if "task" in workload.options else ()
    commands = {
        f"fit {fitted:,}": (
            ("fit", normal, "--out", model, *weights, *photos),
            (directory / "spec", "fit", normal, peer),
        ),
        f"score {scored:,}": (
            ("score", model, new, "--out", out),
            (peer, "score", new, directory / "theirs.csv"),
        ),
    }
    for name, (ours, theirs) in commands.items():
        own = time_process(lambda _, ours=ours: ("-m", "fsjax", *ours), options.repeats)
        other = time_process(lambda _, theirs=theirs: (*PEER, *theirs), options.repeats)
        peers = {"PyTorch": other}
        if "PyOD" in workload.libraries and importlib.util.find_spec("pyod"):
            job = ("-c", PYOD, ours[0], theirs[-2], directory / "pyod")
            peers["PyOD"] = time_process(lambda _, job=job: job, options.repeats)
        yield f"fsjax {name}", add_import_time(own, "fsjax.cli.score", options), peers


def saved(examples, path):
    """As a CSV file, or as a directory of JPEG files."""
    if examples.ndim == 2:
        pd.DataFrame(examples).add_prefix("x").round(4).to_csv(
            path.with_suffix(".csv"), index=False
        )
        return path.with_suffix(".csv")
    path.mkdir()
    for index, image in enumerate(examples):
        Image.fromarray(image).save(path / f"{index}.jpg")
    return path
