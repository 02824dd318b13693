"""Turns the TPC-H templates that the tpchgen crate carries into one statement each."""

import re

# The specification's values for validation, in the order of each template's placeholders.
PARAMETERS = {
    1: "90",
    2: "15,BRASS,EUROPE",
    3: "BUILDING,1995-03-15",
    4: "1993-07-01",
    5: "ASIA,1994-01-01",
    6: "1994-01-01,0.06,24",
    7: "FRANCE,GERMANY",
    8: "BRAZIL,AMERICA,ECONOMY ANODIZED STEEL",
    9: "green",
    10: "1993-10-01",
    11: "GERMANY",
    12: "MAIL,SHIP,1994-01-01",
    13: "special,requests",
    14: "1995-09-01",
    15: "1996-01-01",
    16: "Brand#45,MEDIUM POLISHED,49,14,23,45,19,3,36,9",
    17: "Brand#23,MED BOX",
    18: "300",
    19: "Brand#12,Brand#23,Brand#34,1,10,20",
    20: "forest,1994-01-01,CANADA",
    21: "SAUDI ARABIA",
    22: "13,31,23,29,30,18,17",
}
LIMITS = {2: 100, 3: 10, 10: 20, 18: 100, 21: 100}


def statement(number: int, template: str, scale: float) -> str:
    values = PARAMETERS[number].split(",")
    if number == 11:
        values.append(f"{0.0001 / scale:.10f}".rstrip("0"))
    text = re.sub(r":(\d+)", lambda match: values[int(match[1]) - 1], template)
    text = text.replace("day (3)", "day").strip().removesuffix(";")
    if number == 15:
        # The specification's approved variant, with a common table expression for the view.
        view, query, _drop = text.replace("revenue:s", "revenue").split(";")
        head, body = view.removeprefix("create view ").split(" as\n", 1)
        text = f"with {head} as (\n{body}\n){query}"
    return f"{text}\nlimit {LIMITS[number]}" if number in LIMITS else text
