"""Unusual names, dates and numbers give no traceback, and send no control code to the terminal."""

import io
import os
import sys

import numpy as np
import pandas as pd
import pytest

from fsjax.cli import main
from tests.helpers import draw_normal


def make_log(row_count=80):
    log = pd.DataFrame(draw_normal(row_count, 2).astype(float), columns=["flow", "温度\x1b[2J"])
    return log.assign(time=pd.date_range("2025-01-01", periods=row_count, freq="min").astype(str))


def run_audit(path, log, *options):
    log.to_csv(path, index=False)
    return main(
        ["audit", str(path), "--out", str(path.with_name("scores.csv")), *map(str, options)]
    )


def test_an_error_and_a_narrow_encoding_escape_a_name(tmp_path, monkeypatch, capsys):
    assert run_audit(tmp_path / "log.csv", make_log(), "--ignore", "absent") == 2
    assert "温度\\x1b[2J" in capsys.readouterr().err
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert run_audit(tmp_path / "log.csv", make_log()) == 0
    stdout.flush()
    assert b"\\u6e29\\u5ea6\\x1b[2J" in stdout.buffer.getvalue()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Glyph")
def test_a_report_takes_placeholder_dates_huge_values_and_an_undecodable_file_name(tmp_path):
    log = make_log()
    log.loc[[0, 79], "time"] = "0001-01-01 00:00:00", "9999-12-31 00:00:00"
    log.loc[[30, 50], "flow"] = 1e308, -1e308
    path, report = tmp_path / os.fsdecode(b"\xe9t\xe9.csv"), tmp_path / "report.html"
    assert run_audit(path, log, "--window", 4, "--report", report) == 0
    assert "Highest scores" in report.read_text()
    assert pd.read_csv(tmp_path / "scores.csv")["is_anomaly"][[30, 50]].all()


def test_a_workbook_is_not_written_as_csv(tmp_path, capsys):
    np.save(tmp_path / "x.npy", draw_normal(30, 2))
    assert main(["audit", str(tmp_path / "x.npy"), "--out", str(tmp_path / "s.xlsx")]) == 2
    assert "name it s.csv" in capsys.readouterr().err and not (tmp_path / "s.xlsx").exists()


@pytest.mark.filterwarnings("ignore:standard input")
def test_a_huge_live_line_is_skipped():
    from fsjax.io import live
    from fsjax.io.dialect import Hints

    pipe = io.BytesIO(b"a,b\n1,2\n" + b"x" * 200_000 + b"\n3,4\n")
    assert sum(map(len, live.read_tables(pipe, Hints(names=["a", "b"])))) == 2
