"""Every spelling of a log's times gives the same model."""

import dateutil.tz
import numpy as np
import pandas as pd
import pytest

from fsjax import Detector, InputError

TIMES = pd.Series(pd.date_range("2025-05-02", periods=24 * 10, freq="h"))
LOAD = 50 + 10 * np.sin(np.arange(len(TIMES)) * np.pi / 12)
LOG = pd.DataFrame({"load": LOAD + np.random.default_rng(0).normal(0, 0.5, len(TIMES))})
LOG.loc[200:203, "load"] -= 6  # Within the daily range, and so seen only against the cycle.
FITTED_ROWS = 24 * 7


def format_times(layout, offset="0h"):
    return (TIMES + pd.Timedelta(offset)).dt.strftime(layout)


def add_columns(**columns):
    return pd.DataFrame(columns).join(LOG)


SPELLINGS = {
    "index": LOG.set_index(TIMES),
    "text_index": LOG.set_index(format_times("%Y-%m-%d %H:%M")),
    "fields": add_columns(Year=2025, Month=5, Day=TIMES.dt.day, Hour=TIMES.dt.hour),
    "restated": add_columns(
        a=TIMES, b=format_times("%Y-%m-%d %H:%M", "1h"), c=format_times("%H:%M")
    ),
    "unnamed_unix": add_columns(a=TIMES.astype("datetime64[s]").astype("int64")),
    "periods": LOG.set_index(TIMES).to_period("h"),
    "dateutil": add_columns(time=TIMES.dt.tz_localize(dateutil.tz.tzutc())),
    "dateutil_file": add_columns(time=TIMES.dt.tz_localize(dateutil.tz.gettz("Europe/Oslo"))),
    "day_first": add_columns(time=format_times("%d/%m/%Y %H:%M")),
    "month_first": add_columns(time=format_times("%m/%d/%Y %I:%M %p")),
    "date_and_clock": add_columns(a=format_times("%d/%m/%Y"), b=format_times("%H.%M.%S")),
    "typed_clock": add_columns(a=TIMES.dt.date, b=TIMES.dt.time),
    "date_and_hour": add_columns(a=format_times("%Y-%m-%d"), b=TIMES.dt.hour),
    "compact_pair": add_columns(a=format_times("%Y%m%d").astype(int), b=100 * TIMES.dt.hour),
    "spreadsheet": add_columns(date=(TIMES - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D")),
    "compact": add_columns(a=format_times("%Y%m%d%H%M").astype(int)),
    "hour_24": add_columns(
        a=format_times("%Y-%m-%d %H:%M").where(
            TIMES.dt.hour > 0, format_times("%Y-%m-%d 24:00", "-1D")
        )
    ),
    "iso_interval": add_columns(a=format_times("%Y-%m-%dT%H:%M:%SZ/PT1H")),
    "interval": add_columns(
        a=format_times("%d.%m.%Y %H:%M - ") + format_times("%d.%m.%Y %H:%M", "1h")
    ),
    **{
        f"unix_{unit}": add_columns(ts=TIMES.astype(f"datetime64[{unit}]").astype("int64"))
        for unit in ("s", "ms", "us", "ns")
    },
}


def find_events(log, **options):
    detector = Detector(window=8, false_alarm_rate=0.01, **options).fit(log[:FITTED_ROWS])
    return detector.decision_function(log[FITTED_ROWS:]), detector.events(log[FITTED_ROWS:])


@pytest.fixture(scope="module")
def expected_scores():
    return find_events(add_columns(time=TIMES))[0]


@pytest.mark.slow
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_gives_the_same_scores_and_times(spelling, expected_scores):
    scores, events = find_events(SPELLINGS[spelling])
    np.testing.assert_allclose(scores, expected_scores, 1e-5)
    peak_time = events.loc[events["peak"].idxmax(), "peak_at"].tz_localize(None)
    assert TIMES[200] <= peak_time <= TIMES[203]


def test_columns_that_restate_the_time_cause_no_alarms(expected_scores):
    fields = {"day": TIMES.dt.day, "month": TIMES.dt.month, "uptime": 3600 * np.arange(len(TIMES))}
    detector = Detector(window=8).fit((log := add_columns(time=TIMES, **fields))[:FITTED_ROWS])
    assert all("far out of range" in detector.columns_[name] for name in fields)
    flagged = detector.predict(log[FITTED_ROWS:].assign(month=6))
    assert flagged[32:36].all() and not flagged[:24].any()
    assert (flagged == (expected_scores > detector.threshold())).mean() > 0.9


def test_an_ambiguous_date_is_refused_unless_the_order_is_given():
    times = pd.date_range("2025-05-02", periods=240, freq="min").strftime("%d/%m/%Y %H:%M")
    with pytest.raises(InputError, match="day_first"):
        find_events(log := add_columns(time=times))
    log.loc[200, "load"] = 500
    for day_first, month in ((True, 5), (False, 2)):
        assert set(find_events(log, day_first=day_first)[1]["start"].dt.month) == {month}
