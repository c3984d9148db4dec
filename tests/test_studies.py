"""The study's verdicts on results that are known, and one real run of its command."""

import csv
import itertools
import subprocess
import sys
from pathlib import Path

import pytest

from fsjax import config as configs
from studies import budget, comparison, contamination, references, shots, stop_loss, tuning
from studies.contenders import CONFIG_NAMES, INDUSTRIAL
from studies.lab import Lab

ROOT = Path(__file__).parent.parent
GUEST = """
from fsjax.config import defaults

def get_config():
    return defaults("memory")
"""


class Scripted(Lab):
    """Builds each real config, and gives its runs the AUC that `auc` says."""

    def __init__(self, size, auc, skipped=()):
        sources = {name: "" if name in skipped else "sample" for name in CONFIG_NAMES}
        super().__init__(budget.get_config(size), sources, Path(), {})
        self.auc = auc

    def run(self, contender, dataset, changes=None):
        config = configs.resolve_config(self.config(contender, dataset, changes or {}))
        data, sweep = config["data"], {k: v for k, v in config["sweep"].items() if v}
        axes = data["normal_classes"] or "01", config["seeds"][:2], *sweep.values()
        rows = []
        for name, seed, *values in itertools.product(*axes):
            row = {"method": contender, "dataset": dataset, "normal_class": str(name), "seed": seed}
            row |= {"shots": data["shots"] or "all", **dict(zip(sweep, values, strict=True))}
            value = self.auc(config["model"] | config.get("train", {}) | data | row)
            metrics = ["auc", "f1", "balanced_accuracy"] + ["oracle_auc"] * config["oracle"]
            history = {"seconds": 1.0, "loss": [1.0, 0.5], "spread": [1.0, 0.5]}
            rows.append(row | dict.fromkeys(metrics, value) | history)
        return rows

    def write_report(self, dataset, baseline):
        """Scripted runs have no workdirs to report on."""


def verdicts(findings, words):
    return {claim.verdict for claim in findings.claims if words in claim.text}


@pytest.mark.parametrize(("auc", "verdict"), [(0.976, "reproduced"), (0.974, "not reproduced")])
def test_a_figure_is_reproduced_within_half_a_point(auc, verdict):
    found = comparison.run(Scripted("small", lambda run: auc))
    assert found.claims[0].verdict == verdict
    assert f"{100 * auc:.1f} ± 0.0 (98.0)" in found.text
    assert verdicts(found, "MVTec") == verdicts(found, "all of a class") == {"undecided"}


def test_the_full_budget_decides_what_the_small_one_cannot():
    found = comparison.run(Scripted("full", lambda run: 0.99 if run["shots"] == "all" else 0.9))
    assert verdicts(found, "all of a class") == {"not reproduced"}


def test_tuning_chooses_on_validation_and_tests_that_point_alone():
    def auc(run):  # The test set would prefer another rate.
        expected = {"0": 1e-4, "1": 1e-6}[run["normal_class"]] if run["validation"] else 1e-5
        return 0.9 if run["learning_rate"] == expected else 0.6

    tuned = [row for row in tuning.run(Scripted("small", auc)).rows if row["method"] == "Tuned"]
    selected = {(row["normal_class"], row["learning_rate"], row["auc"]) for row in tuned}
    assert selected == {("0", 1e-4, 0.6), ("1", 1e-6, 0.6)}


@pytest.mark.parametrize("skipped", [(), (INDUSTRIAL, "CIFAR-10"), tuple(CONFIG_NAMES)])
@pytest.mark.parametrize("study", [comparison, shots, contamination, stop_loss, references, tuning])
def test_a_study_writes_its_files_whichever_data_is_missing(tmp_path, study, skipped):
    found = study.run(Scripted("small", lambda run: 0.8 + run["seed"] / 50, skipped))
    found.write(tmp_path, "study", "A budget.")
    assert {path.suffix for path in tmp_path.iterdir()} == {".csv", ".md", ".png"}
    assert len(list(csv.DictReader((tmp_path / "study.csv").open()))) == len(found.rows)
    if len(skipped) == len(CONFIG_NAMES):
        assert verdicts(found, "") <= {"undecided"}
        assert found.rows == []
    elif not skipped:
        assert found.rows


@pytest.mark.slow
def test_the_comparison_reports_what_training_adds_to_the_untrained_control(tmp_path):
    tiny = budget.get_config("small")
    tiny.update(classes=(1,), test_limit=40, seeds=2, max_epochs=1)
    lab = Lab(tiny, {"MNIST": "sample"}, tmp_path, {})
    lab.contenders = {name: lab.contenders[name] for name in ("FewSOME", "Untrained")}
    aucs = [100 * row["auc"] for name in lab.contenders for row in lab.run(name, "MNIST")]
    lab.write_report("MNIST", baseline="Untrained")
    means, differences = (tmp_path / "reports/MNIST/report.md").read_text().rsplit("Untrained", 1)
    assert f"{sum(aucs[:2]) / 2:.1f}" in means
    assert f"{(sum(aucs[:2]) - sum(aucs[2:])) / 2:+.1f}" in differences
    assert (tmp_path / "reports/MNIST/roc.png").exists()


@pytest.mark.integration
def test_the_command_takes_a_guest_and_resumes(tmp_path):
    (tmp_path / "mine.py").write_text(GUEST)
    command = [sys.executable, "-m", "studies", "--only=shots", f"--workdir={tmp_path}"]
    command += ["--mnist=sample", "--cifar10=", f"--also={tmp_path / 'mine.py'}"]
    small = "classes=(1,)", "shots=(2,)", "baseline_shots=()", "test_limit=60", "seeds=2"
    command += [f"--budget.{change}" for change in small]

    def run():
        subprocess.run(command, cwd=ROOT, check=True, timeout=300)
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("experiments/*/runs/*")}

    first = run()
    assert first and all(path.suffix == ".json" for path in first)
    assert run() == first
    rows = list(csv.DictReader((tmp_path / "shots.csv").open()))
    assert [row["method"] for row in rows] == ["FewSOME", "FewSOME", "mine", "mine"]
    assert float(rows[0]["auc"]) > 0.9 and float(rows[0]["seconds"]) > 0
    assert "undecided" in (tmp_path / "claims.md").read_text()
    assert "2 seeds" in (page := (tmp_path / "shots.md").read_text()) and "60 test images" in page
