"""Generated business tables with planted faults. Each fault breaks one rule of the other rows."""

import numpy as np
import pandas as pd

ROW_COUNT, FAULTS_PER_KIND = 4000, 4


def draw_levels(random, level_count, row_count, skew=0.7):
    weights = 1 / np.arange(1, level_count + 1) ** skew
    return random.choice(level_count, row_count, p=weights / weights.sum())


def draw_weekdays(random, row_count):
    return pd.Series(random.choice(pd.bdate_range("2025-01-01", periods=250), row_count))


def select_fault_rows(random, row_count, kinds):
    """Returns distinct rows for each kind, and as many others."""
    rows = random.permutation(row_count)[: FAULTS_PER_KIND * (len(kinds) + 1)]
    *faulty, others = rows.reshape(-1, FAULTS_PER_KIND)
    return dict(zip(kinds, faulty, strict=True)), others


def move_to_saturday(dates):
    return dates + pd.to_timedelta(5 - dates.dt.weekday, "D")


def generate_invoices(random, row_count=ROW_COUNT):
    product = draw_levels(random, 60, row_count)
    category, list_price = random.integers(8, size=60), random.lognormal(3.5, 1.1, 60)
    sellers = random.permuted(np.tile(np.arange(30), (8, 1)), axis=1)  # The first six sell it.
    vendor = sellers[category[product], draw_levels(random, 6, row_count)]
    table = pd.DataFrame(
        {
            "invoice_id": [f"INV-{100_000 + index}" for index in range(row_count)],
            "posted": (posted := draw_weekdays(random, row_count)),
            "due": posted + pd.to_timedelta(random.choice([14, 30, 60], row_count), "D"),
            "vendor": [f"V{index:02}" for index in vendor],
            "category": [f"C{index}" for index in category[product]],
            "product": [f"P{index:02}" for index in product],
            "quantity": np.ceil(random.lognormal(1.6, 0.9, row_count)),
            "unit_price": (list_price[product] * random.lognormal(0, 0.04, row_count)).round(2),
        }
    )
    kinds = "total", "price", "decimal", "weekend", "duplicate", "vendor", "due"
    rows, originals = select_fault_rows(random, row_count, kinds)
    table.loc[rows["price"], "unit_price"] *= random.choice([0.5, 2], FAULTS_PER_KIND)
    table["total"] = (table["quantity"] * table["unit_price"].round(2)).round(2)
    table.loc[rows["total"], "total"] *= random.uniform(1.1, 1.6, FAULTS_PER_KIND).round(1)
    table.loc[rows["decimal"], "unit_price"] *= 10
    table.loc[rows["weekend"], "posted"] = move_to_saturday(posted[rows["weekend"]])
    outsiders = sellers[category[product[rows["vendor"]]], random.integers(6, 30, FAULTS_PER_KIND)]
    table.loc[rows["vendor"], "vendor"] = [f"V{index:02}" for index in outsiders]
    table.loc[rows["due"], "due"] = posted[rows["due"]] - pd.Timedelta(days=3)
    table.iloc[rows["duplicate"]] = table.iloc[originals]
    return table.round({"unit_price": 2, "total": 2}), rows


def generate_payroll(random, row_count=ROW_COUNT):
    role = draw_levels(random, 24, row_count)
    department, country = role % 6, draw_levels(random, 5, row_count)
    rate = (random.lognormal(3.3, 0.5, 24)[role] * random.lognormal(0, 0.05, row_count)).round(2)
    table = pd.DataFrame(
        {
            "payslip_no": 5000 + np.arange(row_count),
            "department": [f"D{index}" for index in department],
            "role": [f"R{index:02}" for index in role],
            "country": [f"K{index}" for index in country],
            "period_end": (period_end := draw_weekdays(random, row_count)),
            "paid": period_end + pd.to_timedelta(random.integers(1, 8, row_count), "D"),
            "hours": random.uniform(40, 180, row_count).round(1),
            "rate": rate,
        }
    )
    kinds = "gross", "rate", "tax", "net", "duplicate", "department", "late"
    rows, originals = select_fault_rows(random, row_count, kinds)
    table.loc[rows["rate"], "rate"] *= 1.8
    table["gross"] = (table["hours"] * table["rate"].round(2)).round(2)
    table.loc[rows["gross"], "gross"] += 400
    table["tax"] = (table["gross"] * np.array([0.19, 0.25, 0.3, 0.12, 0.42])[country]).round(2)
    table.loc[rows["tax"], "tax"] *= 0.8
    table["net"] = table["gross"] - table["tax"].round(2)
    table.loc[rows["net"], "net"] += 100
    moved = (department[rows["department"]] + 1) % 6
    table.loc[rows["department"], "department"] = [f"D{index}" for index in moved]
    table.loc[rows["late"], "paid"] += pd.Timedelta(days=40)
    table.iloc[rows["duplicate"]] = table.iloc[originals]
    return table.round(dict.fromkeys(["rate", "gross", "tax", "net"], 2)), rows


def generate_shipments(random, row_count=ROW_COUNT):
    """No setting was chosen on this one."""
    item, city = draw_levels(random, 120, row_count), draw_levels(random, 25, row_count)
    service = draw_levels(random, 3, row_count)
    pieces = np.ceil(random.lognormal(2, 1.2, row_count))
    weight = pieces * random.lognormal(0, 1, 120)[item] * random.lognormal(0, 0.03, row_count)
    days = np.array([7, 3, 1])[service] + random.poisson(0.7, row_count)
    table = pd.DataFrame(
        {
            "tracking": [f"{code:08X}" for code in random.choice(1 << 32, row_count, False)],
            "item_id": [f"SKU{index:04}" for index in item],
            "city": [f"city {index}" for index in city],
            "region": [f"region {index % 4}" for index in city],
            "service": np.array(["ground", "express", "overnight"])[service],
            "shipped": (shipped := draw_weekdays(random, row_count)),
            "delivered": shipped + pd.to_timedelta(days, "D"),
            "pieces": pieces,
            "weight": weight.round(2),
            "freight": (np.array([0.8, 1.9, 4.5])[service] * weight + 6).round(2),
            "duty": np.where(city % 4, 0, random.lognormal(2, 1, row_count)).round(2),
        }
    )
    kinds = "charge", "freight", "pieces", "weekend", "duplicate", "region", "delivered"
    rows, originals = select_fault_rows(random, row_count, kinds)
    table.loc[rows["freight"], "freight"] *= 2
    table["charge"] = table["freight"] + table["duty"]
    table.loc[rows["charge"], "charge"] *= 1.25
    table.loc[rows["pieces"], "pieces"] *= 3
    table.loc[rows["weekend"], "shipped"] = move_to_saturday(shipped[rows["weekend"]])
    table.loc[rows["region"], "region"] = [f"region {(i + 1) % 4}" for i in city[rows["region"]]]
    table.loc[rows["delivered"], "delivered"] = shipped[rows["delivered"]] - pd.Timedelta(days=1)
    table.iloc[rows["duplicate"]] = table.iloc[originals]
    return table.round({"charge": 2}), rows


def add_irrelevant_columns(random, table, count):
    """Normal, log-normal, uniform and categorical ones in turn."""
    draws = (
        lambda n: random.normal(50, 10, n).round(2),
        lambda n: random.lognormal(2, 1, n).round(2),
        lambda n: random.uniform(0, 1, n).round(3),
        lambda n: np.array(list("abcde"))[draw_levels(random, 5, n)],
    )
    return table.assign(**{f"extra_{i}": draws[i % len(draws)](len(table)) for i in range(count)})


GENERATORS = {
    "invoices": generate_invoices,
    "payroll": generate_payroll,
    "shipments": generate_shipments,
}
