"""Patterns in the names of columns. A name supports what the values show, and never decides."""

import re

ID = re.compile(r"(?i:(^|[\s_.-])(id|uid|uuid|guid)$)|[a-z]I[dD]$")
SERIAL = re.compile(
    r"(?i)(^|[\s_.-])(no|nr|num|number|seq|serial|key|invoice)\.?$|^unnamed: 0$|^index$"
)
DATE = re.compile(r"(?i)(^|[\s_])(date|datetime|timestamp)($|[\s_])")
TIME = re.compile(
    r"(?i)(^|[\s_])(date|datetime|timestamp|epoch|unix|ts)($|[\s_])|^(t|seconds)$|^time($|[\s_(\[])"
)
TOTAL = re.compile(r"(?i)total|cumul|counter|odometer|(^|[\s_])(cum|sum|count)($|[\s_])")
AMOUNT = re.compile(r"(?i)amount|price|total|cost|revenue|sales|spend|salary|balance|quantity|qty")
MACHINE = re.compile(r"(?i)machine|host|device|asset|server|equipment|pump|site|plant|line|station")
CALENDAR = re.compile(r"(?i)year|month|quarter|week|day")


def suggests_time_or_id(name: str) -> bool:
    return any(pattern.search(name) for pattern in (ID, SERIAL, TIME))
