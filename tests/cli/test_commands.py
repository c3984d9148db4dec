import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fsjax
from fsjax.cli import main
from tests.io.test_tables import make_machine_table

HOSTILE = "=1+1<script>alert(1)"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command):
    return main(command.split())


def test_help_imports_nothing_slow():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fsjax", "--help"],
        capture_output=True,
        text=True,
    )
    assert "fit" in done.stdout
    assert "numpy" not in done.stderr


@pytest.mark.slow
def test_table_to_report(tmp_path, capsys):
    make_machine_table(300).assign(Site="A", Failed=0).to_csv("normal.csv", index=False)
    new = make_machine_table(50, first=5000).assign(Site="A", Failed=0)
    new.loc[3, ["Shift", "Failed"]] = HOSTILE, 1
    new.loc[7, ["Temp °C", "Failed"]] = 9000, 1
    new.loc[9, ["Site", "Failed"]] = "B", 1
    new.to_csv("new.csv", index=False)
    assert run("fit normal.csv --out m --ignore failed") == 0
    assert "Record: id, running total" in capsys.readouterr().out
    assert run("score m new.csv --out s.csv --report r.html --label Failed") == 0
    assert capsys.readouterr().err == ""

    scores = pd.read_csv("s.csv")
    assert list(scores) == ["id", "score", "p_value", "is_anomaly", "reasons"]
    assert scores["reasons"][7].startswith("Temp °C = 9000")
    assert set(scores.nlargest(3, "score")["id"]) == {4, 8, 10}
    assert 3 <= scores["is_anomaly"].sum() < 10
    np.testing.assert_allclose(scores["score"], fsjax.load("m").decision_function(new), rtol=1e-6)
    page = (tmp_path / "r.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "://" not in page
    assert "AUC <b>1.000" in page

    before = (tmp_path / "new.csv").read_bytes()
    for out in ("new.csv", "m"):
        assert run(f"score m new.csv --out {out}") == 2
    assert run("fit normal.csv --out new.csv") == 2
    assert (tmp_path / "new.csv").read_bytes() == before
    assert run("score m new.csv --out s.csv --label Running") == 2
    assert "--ignore 'Running'" in capsys.readouterr().err


@pytest.mark.slow
def test_log_with_a_window(tmp_path):
    steps = np.arange(1500)
    noise = np.random.default_rng(0).normal(0, 0.1, (2, 1500))
    log = pd.DataFrame({"t": steps, "flow": np.sin(steps / 4) + noise[0], "$heat$": noise[1]})
    log.loc[1200:1230, "flow"] = 0.0  # A stuck sensor, well within the normal range.
    log[:600].to_csv("normal.csv", index=False)
    log[600:].to_csv("new.csv", index=False)
    assert run("fit normal.csv --out m --window 16") == 0
    assert run("score m new.csv --out s.csv --report r.html") == 0
    flagged = pd.read_csv("s.csv")["is_anomaly"]
    assert len(flagged) == 900
    assert flagged[605:625].all() and flagged[:550].mean() < 0.12
    assert "The log" in (tmp_path / "r.html").read_text()


@pytest.mark.integration
def test_images_with_a_corrupt_one(tmp_path, sample, capsys):
    def save(directory, x):
        (tmp_path / directory).mkdir(parents=True)
        for index, image in enumerate(x):
            Image.fromarray(image[..., 0]).save(tmp_path / directory / f"{index}.png")

    trousers = sample.x_train[sample.y_train == 1]
    save("part/train/good", trousers[:20])
    save("part/test/good", trousers[20:23])
    save("part/test/bag", sample.x_train[sample.y_train == 8][:3])
    assert run("fit part --out m") == 0
    (tmp_path / "part/test/bag" / f"{HOSTILE}.png").write_bytes(b"not a picture")
    assert run("score m part --out s.csv --report r.html") == 1
    scores = pd.read_csv("s.csv", index_col="id")
    assert scores["error"].dropna().index.tolist() == [f"test/bag/{HOSTILE}.png"]
    assert scores["score"].notna().sum() == 6
    assert scores.loc["test/bag/0.png", "is_anomaly"] == 1
    page = (tmp_path / "r.html").read_text()
    assert "Nearest normal" in page and "Against the labels" in page and "<script" not in page
    assert run("score m part/test/bag --out s.csv") == 1
    assert pd.read_csv("s.csv")["id"].iloc[-1] == f"'{HOSTILE}.png"

    capsys.readouterr()
    (tmp_path / "empty").mkdir()
    make_machine_table().to_csv("table.csv")
    for command, message in {
        "fit part/test/bag --out other": f"{HOSTILE}.png: cannot be read",
        "fit empty --out other": "holds no images",
        "score m table.csv --out s.csv": "holds a table, but the model was fitted on images",
        "score table.csv part --out s.csv": "not an fsjax model",
    }.items():
        assert run(command) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "other").exists()


def test_a_row_that_is_off_in_every_column_still_gets_a_reason(tmp_path):
    rows = np.random.default_rng(0).normal(size=(201, 100))
    np.save("normal.npy", rows[:200])
    np.save("new.npy", rows[200:] + 30)
    assert run("fit normal.npy --out m") == 0
    assert run("score m new.npy --out s.csv --report r.html") == 0
    assert (tmp_path / "r.html").read_text().count("<td>column ") == 3


def test_any_method_by_name(capsys):
    np.save("normal.npy", np.random.default_rng(0).normal(size=(50, 8, 2)))
    assert run("fit normal.npy --out m --method series_memory --config model.neighbours=3") == 0
    assert fsjax.load("m").model_.method.scorer.neighbours == 3
    assert run("fit normal.npy --out m --method svm") == 2
    assert "deep_svdd, defect_memory, drocc" in capsys.readouterr().err


@pytest.mark.integration
def test_audit_add_and_calibrate(tmp_path, capsys):
    frame = make_machine_table(400).assign(Failed=0, Owner="=cmd")
    frame.loc[[5, 6], "Failed"], frame.loc[5, "Temp °C"] = 1, 99_999
    frame.to_csv("all.csv", index=False)
    assert (
        run("audit all.csv --out a.csv --label Failed --keep Serial --keep Owner --report r.html")
        == 0
    )
    said, ranked = capsys.readouterr().out, pd.read_csv("a.csv").set_index("rank")
    assert "probably not normal: Row 6" in said and "even if all is well" in said
    assert ranked.loc[1, ["Serial", "Owner"]].tolist() == ["S-5", "'=cmd"]
    page = (tmp_path / "r.html").read_text()
    assert (
        "Misses: the 1 worst of 1" in page and "False alarms: the 6 worst" in page and "S-5" in page
    )

    frame[5:6].to_csv("unusual.csv", index=False)
    make_machine_table(200, 1000).assign(Owner="=cmd").to_csv("good.csv", index=False)
    assert run("fit all.csv --out m --ignore Failed --threshold 1000") == 0
    assert "to 1000." in capsys.readouterr().out and fsjax.load("m").threshold() == 1000
    assert run("calibrate m good.csv --bad unusual.csv") == 0
    printed = capsys.readouterr().out
    assert "moved from 1000" in printed and "Recall on 1 bad examples" in printed
    assert run("add m unusual.csv") == 0 and not fsjax.load("m").predict("unusual.csv").any()
    assert run("score m good.csv unusual.csv --out s.csv --threshold 0") == 0
    assert pd.read_csv("s.csv")[["id", "is_anomaly"]].iloc[-1].tolist() == ["unusual.csv:1", 1]


@pytest.mark.slow
def test_scores_that_were_added_to_are_kept_and_a_private_file_stays_private(tmp_path):
    make_machine_table().to_csv("normal.csv", index=False)
    for name, command in (("m", "fit normal.csv"), ("s.csv", "score m normal.csv --keep Serial")):
        assert run(f"{command} --out {name}") == 0
        (tmp_path / name).chmod(0o600)
        assert run(f"{command} --out {name}") == 0
        assert (tmp_path / name).stat().st_mode & 0o777 == 0o600
    pd.read_csv("s.csv").assign(checked="sound").to_csv("s.csv", index=False)
    before = (tmp_path / "s.csv").read_bytes()
    assert run("score m normal.csv --out s.csv --keep Serial") == 2
    assert run("score m s.csv --out s.csv --keep Serial --keep checked") == 2
    assert (tmp_path / "s.csv").read_bytes() == before
