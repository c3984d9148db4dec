"""The share of planted faults in an audit's top 1%, the AUC on ai4i2020, and an audit's time."""

import collections

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest

import fsjax
from benchmarks import business_tables, common
from fsjax.evaluation.metrics import compute_auc

SEEDS, IRRELEVANT_COUNTS = range(5), (0, 20)
LARGE_ROW_COUNT, LARGE_COLUMN_COUNT = 100_000, 50
AI4I_LABELS = ["Machine failure", "TWF", "HDF", "PWF", "OSF", "RNF"]


def rank_with_isolation_forest(table):
    """Dates are numbers, and categories are one-hot."""
    numbers = table.select_dtypes(["number", "datetime"]).apply(pd.to_numeric)
    text = table.drop(columns=numbers.columns)
    x = pd.get_dummies(numbers.join(text.loc[:, text.nunique() < 200])).to_numpy(float)
    return pd.Series(IsolationForest(random_state=0).fit(x).score_samples(x)).rank().to_numpy()


RANKERS = {
    "Detector": lambda table: fsjax.Detector().audit(table)["rank"].to_numpy(),
    "IForest": rank_with_isolation_forest,
}


def measure_faults(name, irrelevant_count, rank):
    found = collections.defaultdict(list)
    for seed in SEEDS:
        table, rows = business_tables.GENERATORS[name](random := np.random.default_rng(seed))
        ranks = rank(business_tables.add_irrelevant_columns(random, table, irrelevant_count))
        for kind, indices in rows.items():
            found[kind] += list(ranks[indices] <= len(table) / 100)
    by_kind = ", ".join(f"{kind} {100 * np.mean(each):.0f}" for kind, each in found.items())
    return f"{100 * np.mean(list(found.values())):.1f}", by_kind


def main() -> None:
    parts = [*business_tables.GENERATORS, "ai4i2020", "time"]
    options = common.build_parser(__doc__, parts).parse_args()
    common.print_header("Table", "Model", "Irrelevant columns", "In the top 1%", "By kind")
    for name in (one for one in options.only if one in business_tables.GENERATORS):
        for model, rank in RANKERS.items():
            for count in IRRELEVANT_COUNTS:
                common.show(name, model, count, *measure_faults(name, count, rank))
    if "ai4i2020" in options.only:
        table = pd.read_csv(options.data / "csv/ai4i2020.csv")
        labels = table[AI4I_LABELS[0]].to_numpy(bool)
        common.print_header("ai4i2020", "AUC")
        for model, rank in RANKERS.items():
            common.show(model, compute_auc(-rank(table.drop(columns=AI4I_LABELS)), labels))
    if "time" in options.only:
        table, _ = business_tables.generate_invoices(
            random := np.random.default_rng(0), LARGE_ROW_COUNT
        )
        table = business_tables.add_irrelevant_columns(
            random, table, LARGE_COLUMN_COUNT - table.shape[1]
        )
        numbers = pd.DataFrame(random.normal(size=table.shape))
        common.print_header("100,000 by 50", "Model", "First, s", "Warm, s")
        for title, rows in (("invoices", table), ("numbers", numbers)):
            for model, rank in RANKERS.items():
                common.show(title, model, *(common.time_call(rank, rows)[0] for _ in range(2)))


if __name__ == "__main__":
    main()
