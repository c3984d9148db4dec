"""No inference about a column may hide a wild value, or flag the ordinary rows that follow."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsjax import Detector, InputError
from fsjax.io import images, sentinels
from fsjax.modalities.log import counters

ROW_COUNT = 256
GENERATORS = {
    "gaussian": lambda random, n: random.normal(500, 50, n),
    "centered": lambda random, n: random.normal(0, 1, n),
    "log_normal": lambda random, n: random.lognormal(3, 1.5, n),
    "poisson": lambda random, n: random.poisson(4, n),
    "uniform_integers": lambda random, n: random.integers(100, 5000, n),
    "row_number": lambda random, n: np.arange(n) + 1,
    "running_total": lambda random, n: random.uniform(1, 2, n).cumsum(),
    "unix_time": lambda random, n: 1_700_000_000 + 60 * np.arange(n),
    "large": lambda random, n: random.normal(5e9, 1e8, n).round(),
    "few_codes": lambda random, n: random.integers(1, 6, n),
    "constant": lambda random, n: np.full(n, 7),
}
NAMES = ["value", "total", "order_id", "index", "count", "timestamp", "serial no", "year"]


def make_sensors(row_count, seed=0):
    values = np.random.default_rng(seed).normal([10, 200], [1, 5], (row_count, 2))
    return pd.DataFrame(values, columns=["speed", "torque"])


@pytest.mark.integration
@settings(max_examples=30)
@given(
    st.dictionaries(
        st.sampled_from(NAMES), st.sampled_from(list(GENERATORS)), min_size=3, max_size=3
    ),
    st.sampled_from(["as_generated", "sorted", "descending", "shuffled"]),
    st.integers(0, 1000),
)
def test_a_value_1000_times_out_of_range_is_flagged_in_any_column(columns, order, seed):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {name: GENERATORS[kind](random, ROW_COUNT) for name, kind in columns.items()}
    )
    if order == "shuffled":
        table = table.sample(frac=1, random_state=seed)
    elif order != "as_generated":
        table = table.sort_values(table.columns[0], ascending=order == "sorted")
    detector, wild = Detector().fit(table), table.iloc[[100] * 6].astype(float)
    for position, name in enumerate(table):
        magnitude = 1000 * max(table[name].abs().max(), np.ptp(table[name]))
        wild.iloc[2 * position : 2 * position + 2, position] = magnitude, -magnitude
    assert detector.predict(wild).all(), detector.columns_
    assert detector.predict(table).mean() < 0.15


@pytest.mark.parametrize("name", ["x", "meter_total", "order_id"])
@pytest.mark.parametrize("kind", ["row_number", "running_total", "unix_time"])
def test_a_running_column_passes_as_it_grows_and_may_be_absent(kind, name):
    table = make_sensors(1000).assign(**{name: GENERATORS[kind](np.random.default_rng(0), 1000)})
    table.loc[999, "speed"] = 30
    detector, later = Detector().fit(table[:ROW_COUNT]), table[ROW_COUNT:]
    scores = detector.decision_function(later)
    assert (scores > detector.threshold()).mean() < 0.1 and scores.argmax() == len(later) - 1
    np.testing.assert_allclose(detector.decision_function(later.drop(columns=name)), scores, 1e-5)
    np.testing.assert_allclose(detector.decision_function(later[9:10]), scores[9:10], 1e-4)


@pytest.mark.parametrize(("bits", "signed"), [(8, False), (8, True), (12, False), (16, True)])
def test_a_counter_wraps_at_any_width_and_a_stall_is_caught(bits, signed):
    increments = np.random.default_rng(0).normal(2**bits / 7, 2**bits / 100, 1200).round()
    increments[1100:1120] = 0
    readings = increments.cumsum() % 2**bits - signed * 2 ** (bits - 1)
    assert counters.infer_modulus([readings[:600]]) == 2**bits
    log = make_sensors(1200).assign(x=readings)
    detector = Detector(window=8).fit(log[:600])
    flagged = detector.predict(log[600:])
    assert "increments" in detector.columns_["x"]
    assert flagged[:480].mean() < 0.15 and flagged[505:515].all()


def test_a_wild_counter_reading_is_flagged_although_it_has_no_increment():
    log = make_sensors(700).assign(x=GENERATORS["running_total"](np.random.default_rng(0), 700))
    detector = Detector(window=8).fit(log[:600])
    assert detector.predict(log[650:651].assign(x=1e7)).tolist() == [1]
    assert detector.predict(log[600:]).mean() < 0.2


@pytest.mark.parametrize("sentinel", [-9999, -999.9, 9999, -200, -32768, -3276.8, -6999, 3.4e38])
@pytest.mark.parametrize("as_array", [False, True])
def test_a_sentinel_is_an_empty_cell(sentinel, as_array):
    is_missing = np.random.default_rng(1).random(2 * ROW_COUNT) < 0.1

    def compute_scores(fill_value):
        table = make_sensors(2 * ROW_COUNT)
        table.loc[is_missing, "speed"] = fill_value
        x = table.to_numpy(np.float32) if as_array else table
        return Detector().fit(x[:ROW_COUNT]).decision_function(x[ROW_COUNT:])

    np.testing.assert_allclose(compute_scores(sentinel), compute_scores(np.nan), 1e-5)


@pytest.mark.parametrize(
    "values", [[-1, 1] * 50, [0, 999] * 50, [*range(990, 1000)] * 9, [0] * 50 + [*range(500, 550)]]
)
def test_codes_limits_and_idle_states_are_not_sentinels(values):
    assert sentinels.find_sentinels(np.array(values, float)) == []
    assert sentinels.find_sentinels(np.array(values + [-99999] * 3, float)) == [-99999]


def test_nodata_pixels_set_no_scale_and_a_large_gap_stays_visible():
    height_map = np.add.outer(np.arange(64.0), np.zeros(64))[..., None].astype(np.float32)
    damaged = height_map.copy()
    damaged[40, ::8] = damaged[20:36, 20:36] = -9999
    filled = images.fill_nodata(damaged)
    assert abs(filled - height_map)[40].max() <= 1 and filled[28, 28] == filled.min() == 0


@pytest.mark.parametrize(
    ("layout", "other"), [("€{:.2f}", "£80.00"), ("{:.1f} kg", "80 lb"), ("{:.1f} MW", "80 mW")]
)
def test_an_amount_in_another_unit_is_flagged(layout, other):
    amounts = np.random.default_rng(0).normal(80, 5, ROW_COUNT)
    detector = Detector().fit(pd.DataFrame({"amount": list(map(layout.format, amounts))}))
    cells = [layout.format(80), "80", other]
    assert detector.predict(pd.DataFrame({"amount": cells})).tolist() == [0, 0, 1]


@pytest.mark.parametrize("suffixes", [(" DR", " CR"), ("", " CR"), (" g", " kg")])
def test_each_common_unit_keeps_its_magnitudes(suffixes):
    random = np.random.default_rng(0)
    cells = [f"{size:.2f}{suffixes[0]}" for size in random.normal(400, 40, 200)]
    cells += [f"{size:.2f}{suffixes[1]}" for size in random.normal(5, 0.5, 56)]
    detector = Detector().fit(pd.DataFrame({"amount": random.permutation(cells)}))
    cells = [f"{size:.2f}{suffix}" for suffix in suffixes for size in (400, 5)]
    assert detector.predict(pd.DataFrame({"amount": cells})).tolist() == [0, 1, 1, 0]


def test_bare_numbers_among_thousands_keep_their_magnitude():
    sizes = np.random.default_rng(0).normal(1100, 150, ROW_COUNT)
    cells = [f"{size / 1000:.2f}k" if size >= 1000 else f"{size:.0f}" for size in sizes]
    detector = Detector().fit(pd.DataFrame({"size": cells}))
    assert detector.predict(pd.DataFrame({"size": ["900", "1.15k", "9.00k", "2"]})).tolist() == [
        0,
        0,
        1,
        1,
    ]


def test_no_number_is_encoded_as_an_empty_or_invalid_cell_is():
    table = make_sensors(ROW_COUNT).assign(size=np.random.default_rng(0).lognormal(0, 2, ROW_COUNT))
    modality, magnitudes = Detector().fit(table).model_.modality, np.logspace(-30, 30, 5000)
    x = np.tile(np.r_[np.nan, np.inf, magnitudes, -magnitudes][:, None], 3)
    empty, invalid, *numbers = modality.encode_numbers(x)
    assert abs(numbers - empty).min() >= 10 and abs(numbers - invalid).min() >= 10


def test_thousands_with_a_full_stop_are_refused_beside_plain_hundreds():
    table = pd.DataFrame({"amount": ["998", "1.002", "1.140", "870"] * 10})
    with pytest.raises(InputError, match="decimal"):
        Detector().fit(table)
    normal_range = Detector(decimal=",").fit(table).model_.modality.normal_range
    assert normal_range.ravel().tolist() == [870, 1140]
