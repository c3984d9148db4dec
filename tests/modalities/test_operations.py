"""Logs as a plant writes them: set-points, long format, local time, outages and lasting shifts."""

import numpy as np
import pandas as pd
import pytest

from fsjax import Detector, InputError, modalities
from fsjax.io.dispatch import open_source
from fsjax.modalities.base import Options

pytestmark = pytest.mark.slow


def make_log(start, row_count, seed, setpoints=(40.0, 60.0, 80.0)):
    random = np.random.default_rng(seed)
    setpoint = np.repeat(random.choice(setpoints, row_count // 100), 100)
    channels = {
        "flow": setpoint + random.normal(0, 0.5, row_count),
        "heat": random.normal(50, 1, row_count),
    }
    times = pd.date_range(start, periods=row_count, freq="min")
    return pd.DataFrame({"time": times, **channels, "setpoint": setpoint}).round(
        {"flow": 3, "heat": 3}
    )


def to_long_format(log, jitter_seconds=0):
    long = log.melt("time", var_name="tag", ignore_index=False).assign(area="north", quality="good")
    delays = np.random.default_rng(0).uniform(0, jitter_seconds, len(long)).round()
    return long.assign(time=long["time"] + pd.to_timedelta(delays, "s")).sort_values(
        "time", kind="stable"
    )


HEALTHY, LATER = make_log("2025-01-01", 3000, 0), make_log("2025-01-06", 1500, 1)
OPTIONS = {"window": 16, "false_alarm_rate": 0.005}


@pytest.fixture(scope="module")
def detector():
    return Detector(**OPTIONS).fit(HEALTHY)


def test_a_channel_is_judged_given_its_set_point(detector):
    assert detector.columns_["flow"] == "number, given setpoint"
    log = make_log("2025-01-06", 1500, 1, setpoints=(50.0, 70.0, 85.0))
    log.loc[700:799, "flow"] -= 4
    table = detector.inspect(log)
    assert table["is_anomaly"][700:800].all() and table["reasons"][750].startswith("flow")
    assert table["is_anomaly"].drop(range(680, 820)).mean() < 0.05


def test_measurements_may_part_or_fail_together():
    random = np.random.default_rng(0)
    load = 10 * np.sin(np.arange(4500) / 23) + 5 * np.sin(np.arange(4500) / 61)
    noise = random.normal(size=(3, len(load)))
    log = pd.DataFrame({"inflow": load + 0.1 * noise[0], "outflow": load + 0.3 * noise[1]})
    log["heat"] = noise[2]
    detector = Detector(**OPTIONS).fit(log[:3000])
    assert detector.columns_["outflow"] == "number, given inflow"
    log.loc[3300:3349, "outflow"] -= 3
    log.loc[3900:3949, ["inflow", "outflow"]] += 50
    table = detector.inspect(log[3000:])
    assert table["is_anomaly"][np.r_[300:350, 900:950]].all()
    assert table["reasons"][325].startswith("outflow") and "outflow" in table["reasons"][925]
    assert table["is_anomaly"].drop(np.r_[280:370, 880:970]).mean() < 0.05


@pytest.mark.parametrize("jitter_seconds", [0, 20])
def test_long_format_scores_as_wide_format_after_the_fact_and_live(detector, jitter_seconds):
    (log := LATER[:400].copy()).loc[200:219, "flow"] -= 4
    pivoted = Detector(**OPTIONS).fit(to_long_format(HEALTHY, jitter_seconds))
    long = to_long_format(log, jitter_seconds)
    expected = detector.decision_function(log)[long.index]
    np.testing.assert_allclose(pivoted.decision_function(long), expected, rtol=0.02)
    assert pivoted.events(long).nlargest(1, "peak")["channels"].item().startswith("flow")
    monitor, whole = pivoted.monitor(), pivoted.monitor().update(long)
    pieces = [monitor.update(long[a:b]) for a, b in [(0, 1), (1, 2), (2, 7), (7, 611), (611, None)]]
    np.testing.assert_allclose(pd.concat(pieces)["score"], whole["score"], rtol=1e-4)
    assert whole["is_anomaly"][(long.index > 200) & (long.index <= 220)].all()


def test_keys_of_several_columns_name_channels_and_machines():
    both = pd.concat(
        [to_long_format(HEALTHY[:300]).assign(area=area) for area in ("north", "south")]
    )
    for key, channel_count, machine_count in (("area", 6, 1), ("machine", 3, 2)):
        source = open_source(both.rename(columns={"area": key}))
        modality = modalities.fit_modality(source, Options(window=8, scales=True))
        assert (len(modality.columns), len(modality.baselines)) == (channel_count, machine_count)


@pytest.mark.parametrize("spelling", ["offsets", "unix", "utc"])
def test_a_daily_cycle_follows_local_time_into_summer(spelling):
    times = pd.date_range("2025-03-18", periods=800, freq="30min", tz="Europe/Berlin")
    load = 5 * np.sin(2 * np.pi * (times.hour + times.minute / 60) / 24) + np.random.default_rng(
        0
    ).normal(0, 0.1, 800)
    cells = {
        "offsets": times.astype(str),
        "unix": times.as_unit("s").astype(int),
        "utc": times.tz_convert("UTC"),
    }
    log = pd.DataFrame({"time": cells[spelling], "load": load})
    log.loc[790, "load"] += 3
    detector = Detector(window=8, timezone=None if spelling == "offsets" else "Europe/Berlin").fit(
        log[:500]
    )
    flagged = detector.predict(log[500:])
    assert flagged[290] and flagged[:280].mean() < 0.15
    assert set(detector.events(log[500:])["kind"]) == {"anomaly"}


def test_another_interval_and_an_unknown_zone_are_refused(detector):
    with pytest.raises(
        InputError, match="every 5 min, but the model was fitted on one every 1 min"
    ):
        detector.predict(LATER[::5])
    with pytest.raises(InputError, match="Europe/Berlin"):
        Detector(window=8, timezone="Berlin").fit(HEALTHY)


@pytest.mark.parametrize("live", [False, True])
def test_events_have_kinds_and_a_fault_inside_a_shift_opens_its_own(detector, live):
    log = LATER.copy()
    log.loc[300:360, "heat"] = np.nan
    log.loc[600:, "heat"] += 8
    log.loc[1200:1210, "flow"] -= 5
    log = log.drop(range(100, 200))
    if live:
        (monitor := detector.monitor()).update(log)
        assert monitor.events["status"][monitor.events["event"] == 1].tolist() == [
            "opened",
            "closed",
        ]
    events = monitor.events.drop_duplicates("event", keep="last") if live else detector.events(log)

    def list_kinds(row):
        return events["kind"][
            abs(events["start"] - LATER["time"][row]) < pd.Timedelta("20min")
        ].tolist()

    assert [list_kinds(row) for row in (100, 305, 600, 1200)] == [
        ["outage"],
        ["outage"],
        ["shift"],
        ["anomaly"],
    ]
    assert (events["start"] > LATER["time"][580]).sum() == 2
    assert detector.predict(log)[500:].all()
