"""Rules between the columns of business tables."""

import numpy as np
import pandas as pd
import pytest

import fsjax
from benchmarks import business_tables
from fsjax import Detector, modalities
from fsjax.io.dispatch import open_source
from fsjax.modalities.base import Options
from fsjax.relations import screening
from fsjax.relations.tables import add_relations
from tests.export.test_onnx import exported
from tests.helpers import draw_normal

INVOICES, FAULTS = business_tables.generate_invoices(np.random.default_rng(7), 6000)
CLEAN = INVOICES.drop(np.concatenate(list(FAULTS.values()))).reset_index(drop=True)


def find_relations(table, checks_keys=False):
    source = open_source(table)
    return add_relations(modalities.fit_modality(source, Options()), source, 0, checks_keys)


@pytest.fixture(scope="module")
def detector():
    return Detector(false_alarm_rate=0.02).fit(CLEAN[:3000])


@pytest.mark.parametrize("seed", range(3))
def test_the_covariance_ignores_faults_and_selects_the_true_predictors(seed):
    x = draw_normal(1500, 12, seed=seed).astype(float)
    x[:, 0] = x[:, 3] - 2 * x[:, 7] + 0.05 * x[:, 0]
    expected = np.cov(x[60:].T)
    x[:60, 0] += 8
    covariance = screening.estimate_covariance(x, np.zeros(len(x), int))
    variances = screening.compute_residual_variances(covariance)
    assert variances[0] == pytest.approx(1 / np.linalg.inv(expected)[0, 0], rel=0.5)
    assert screening.select_predictors(covariance, 0) == [3, 7] and variances[1] > 0.5


def test_independent_columns_have_no_relations():
    table = business_tables.add_irrelevant_columns(
        np.random.default_rng(0), CLEAN[["quantity"]], 24
    )
    assert not hasattr(find_relations(table, checks_keys=True), "relations")


def test_relations_are_found_through_ids_gaps_and_credit_notes():
    table = CLEAN.rename(columns={"product": "product_id"})
    table.loc[::20, ["quantity", "total"]] *= -1
    table.loc[::15, "unit_price"] = np.nan
    roles = find_relations(table).describe_columns()
    assert roles["total"].endswith("checked given quantity and unit_price")
    assert "given product_id" in roles["unit_price"] and "not before posted" in roles["due"]


@pytest.mark.slow
def test_an_audit_ranks_each_kind_of_fault_in_the_top_percent():
    table = business_tables.add_irrelevant_columns(np.random.default_rng(0), INVOICES, 8)
    audit = Detector().audit(table)
    for kind, rows in FAULTS.items():
        assert (audit["rank"][rows] <= len(table) / 100).sum() >= 3, kind
    assert "repeats it" in audit["reasons"][FAULTS["duplicate"][0]]
    assert "another day than a Saturday" in audit["reasons"][FAULTS["weekend"][0]]


@pytest.mark.slow
def test_a_reason_names_the_expected_value_and_the_rate_holds(detector, tmp_path):
    row = CLEAN[(CLEAN["unit_price"] > 100)][:1].assign(quantity=10.0)
    price = row["unit_price"].item()
    detector.save(tmp_path / "model")
    result = fsjax.load(tmp_path / "model").inspect(row.assign(total=round(15 * price)))
    expected = (
        f"total = {round(15 * price):,}; expected {10 * price:,.6g} from quantity and unit_price"
    )
    assert result["is_anomaly"].item() and result["reasons"].item().startswith(expected)
    assert 0.01 < detector.predict(CLEAN[3000:]).mean() < 0.033
    shares = detector.explain(INVOICES.iloc[FAULTS["total"]])
    assert (shares.argmax(1) == list(INVOICES).index("total")).all()


@pytest.mark.integration
def test_relations_and_known_anomalies_are_exported(tmp_path):
    table = CLEAN[["posted", "due", "category", "product", "quantity", "unit_price", "total"]]
    is_bad = (table["category"] == "C1") & table["quantity"].between(3, 4)
    detector = Detector().fit(table[~is_bad][:1500], anomalies=table[is_bad][:20])
    assert "raise the scores" in detector.recipe_ and "relations" in detector.recipe_
    rows = pd.concat(
        [INVOICES.iloc[np.concatenate(list(FAULTS.values()))][list(table)], table[is_bad][20:40]]
    )
    columns = detector.model_.modality.columns
    source = detector.model_.modality.open(rows)
    x = np.transpose([one.parse(source, source.load_all(), i) for i, one in enumerate(columns)])
    (scores,) = exported(detector, tmp_path).run(["score"], {"x": x})
    np.testing.assert_allclose(scores, detector.decision_function(rows), rtol=2e-3)
