"""Tables as businesses have them."""

import numpy as np
import pandas as pd
import pytest

from fsjax import Detector, InputError
from tests.helpers import draw_normal


def make_readings(seed, count=300, **others):
    return pd.DataFrame(draw_normal(count, 2, seed=seed), columns=["a", "b"]).assign(**others)


def make_payments(seed, count=4000, shops=400):
    random, popularity = np.random.default_rng(seed), 1 / np.arange(1, shops + 1)
    shop = random.choice(shops, count, p=popularity / popularity.sum())
    hours = 24 * (7 * random.integers(10, size=count) + random.integers(5, size=count))
    hours = hours + random.uniform(8, 18, count)
    return pd.DataFrame(
        {
            "when": pd.Timestamp("2025-03-03") + pd.to_timedelta(hours, "h").round("s"),
            "shop": [f"shop {number}" for number in shop],
            "kind": [f"kind {number % 4}" for number in shop],
            "amount": random.lognormal(2 + shop % 4, 0.7).round(2),
        }
    )


@pytest.fixture(scope="module")
def on_payments():
    return Detector().fit(make_payments(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "spoil"),
    [
        ("amount", lambda x: -x),
        ("amount", lambda x: x / 200),
        ("amount", lambda x: x * 200),
        ("amount", lambda x: "ERROR"),
        ("amount", lambda x: np.inf),
        ("kind", lambda x: "kind 9"),
        ("when", lambda x: x.dt.normalize() + pd.Timedelta(hours=2)),
        ("when", lambda x: x + pd.to_timedelta(6 - x.dt.day_of_week, "D")),
        ("when", lambda x: x - pd.Timedelta(weeks=52 * 30)),
    ],
)
def test_a_fault_among_many_rare_shops_is_caught_and_named(on_payments, column, spoil):
    new = make_payments(1, 400)
    found = on_payments.inspect(new.assign(**{column: spoil(new[column])}))
    assert found["is_anomaly"].mean() > 0.9
    assert found["reasons"].str.contains(f"{column} = ").mean() > 0.6  # Or it suits another kind.


@pytest.mark.slow
@pytest.mark.parametrize("shops", [400, 20_000])
def test_later_payments_pass_however_many_shops_there_are(shops):
    detector, new = Detector().fit(make_payments(0, 8000, shops)), make_payments(1, 3000, shops)
    assert detector.columns_["shop"].startswith("category")
    assert (
        0.025
        < detector.predict(new.assign(when=new["when"] + pd.Timedelta(weeks=60))).mean()
        < 0.075
    )


@pytest.mark.slow
def test_an_audit_is_not_filled_with_a_small_category():
    currency = np.random.default_rng(0).choice(["EUR", "USD", "GBP"], 4000, p=[0.85, 0.1, 0.05])
    frame = make_payments(0).assign(currency=currency)
    frame.loc[:19, "amount"] /= 200
    flagged = Detector().audit(frame)["is_anomaly"] == 1
    assert flagged[:20].mean() > 0.8 and flagged[currency == "GBP"].mean() < 0.5


def test_an_unseen_value_scores_above_a_rare_one():
    detector = Detector().fit(
        make_readings(0, 1000, site=["Lyon"] * 600 + ["Paris"] * 395 + ["Nice"] * 5)
    )
    common, rare, unseen = (
        np.median(detector.decision_function(make_readings(1, site=site)))
        for site in ("Lyon", "Nice", "Oslo")
    )
    assert common < rare < unseen


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("weight", lambda x: [f"{v:.1f} kg".replace(".", ",") for v in x]),
        ("speed", lambda x: [f"{v:.1f}km/h" for v in x]),
        ("took", lambda x: pd.to_timedelta(x, "s")),
        ("took", lambda x: pd.to_timedelta(x, "s").astype(str)),
        ("lap", lambda x: [f"0:{int(v) // 60:02}:{int(v) % 60:02}" for v in x]),
        ("NO", lambda x: (10 * x).astype(int)),
        ("uv_index", lambda x: (10 * x).astype(int)),
    ],
)
def test_a_measurement_is_used_however_it_is_spelled(name, spell):
    old, new = 70 + 9 * draw_normal(2, 300, seed=5).astype(float)
    detector = Detector().fit(make_readings(0, **{name: spell(old)}))
    assert detector.predict(make_readings(1, **{name: spell(new)})).mean() < 0.12
    assert detector.predict(make_readings(1, **{name: spell(new + 200)})).all()


@pytest.mark.slow
def test_guesses_are_reported_and_can_be_overruled():
    random = np.random.default_rng(0)
    frame = make_readings(
        0, customer_id=random.integers(100, size=300), code=random.choice([11, 50, 52], 300)
    )
    detector = Detector().fit(frame.assign(note=[f"row {index}" for index in range(300)]))
    assert "far out of range" in detector.columns_["customer_id"]
    assert "without note" in detector.recipe_
    detector = Detector(columns={"Customer ID": "number", "code": "category", "b": "ignore"}).fit(
        frame
    )
    assert list(detector.columns_.values())[1:] == [
        "not used: ignored",
        "number",
        "category (3 values)",
    ]
    assert detector.predict(frame.assign(code=51)).all()
    with pytest.raises(InputError, match="columns has 'colour'"):
        Detector(columns={"a": "colour"}).fit(frame)


def test_a_large_constant_cannot_change_unseen_and_a_fraction_may_pass_through_float32():
    detector = Detector().fit(make_readings(0, build=20240101, gain=0.1))
    assert detector.predict(make_readings(1, build=20240102, gain=0.1)).all()
    assert detector.predict(make_readings(1, build=20240101, gain=np.float32(0.1))).mean() < 0.12


@pytest.mark.parametrize("spell", [lambda t: t, lambda t: t.astype(str)])
def test_the_same_instants_score_alike_in_any_zone(spell):
    times = pd.Series(pd.date_range("2024-03-01", periods=900, freq="h", tz="Europe/Berlin"))
    detector = Detector().fit(make_readings(0, 900, t=spell(times)))
    scores = [
        detector.decision_function(make_readings(1, 900, t=spell(times.dt.tz_convert(zone))))
        for zone in ("Europe/Berlin", "UTC", "Asia/Kolkata")
    ]
    np.testing.assert_allclose(scores[1:], scores[:1] * 2)


def test_a_date_that_could_be_two_days_is_refused_if_the_day_matters(on_payments):
    new = make_payments(1, 50)
    for layout in ("%d/%m/%Y %H:%M:%S", "%m/%d/%Y %H:%M:%S"):
        formatted = new.assign(when=new["when"].dt.strftime(layout))
        np.testing.assert_allclose(
            on_payments.decision_function(formatted), on_payments.decision_function(new)
        )
    with pytest.raises(InputError, match="day or the month first"):
        on_payments.predict(new[:1].assign(when="03/04/2025 10:00"))


@pytest.mark.parametrize(
    ("start", "unit"), [("1899-12-30", "1D"), ("1970-01-01", "1s"), ("1970-01-01", "1ms")]
)
def test_dates_as_numbers_and_categories_with_a_full_stop(on_payments, start, unit):
    new = make_payments(1, 50)
    formatted = new.assign(
        when=(new["when"] - pd.Timestamp(start)) / pd.Timedelta(unit), kind=new["kind"] + "."
    )
    np.testing.assert_allclose(
        on_payments.decision_function(formatted), on_payments.decision_function(new)
    )
