"""Recognise a row of units under a CSV file's header, as instruments and data servers write one."""

import re

_SYMBOLS = (  # Each may take a prefix such as k.
    r"m|g|s|A|K|mol|Hz|N|Pa|J|W|Wh|Ah|V|[Oo]hms?|Ω|S|T|F|C|H|M|[lL]|eV|bar|B|rad|Gy|Sv|Bq|Nm|VA|cal|Torr|Da"
)
_WORDS = (
    r"%|‰|° ?[cfknsew]?|℃|deg(rees?)?([ _]?([cfknsew]|celsius|north|south|east|west|true))?|celsius|kelvin"
    r"|fahrenheit|percent|(kilo|centi|milli|micro|nano)?(met(er|re)|gram|second|sec|volt|amp|watt|lit(er|re))s?"
    r"|min(ute)?s?|h(ou)?rs?|h|d|days?|weeks?|months?|y(ea)?rs?|ft|feet|in(ch(es)?)?|mi(les)?|mph|kph|kmh|kts?"
    r"|knots?|lbs?|lbf|oz|psi[ag]?|atm|mmhg|inhg|mb|rpm|bpm|pp[mbt]v?|psu|ntu|db[am]?|lu?x|counts?|cps|px"
    r"|pixels?|a\.u\.|utc|gmt|usd|eur|gbp|[$€£]|unitless|dimensionless|rh|cfs|ha"
)
_FACTOR = rf"([pnuµμmcdhkMGT]?({_SYMBOLS})|(?i:{_WORDS}))(\^?-?\d|[²³])?"
_UNIT = re.compile(
    rf"(1/|%)?{_FACTOR}(( ?[/*·.] ?| |_per_| per ){_FACTOR}){{0,5}}"
    r"|\[[^\]]*\]|\([^)]*\)|\w+ since .+|(?i:[dmy]{2,4}[-/.].+|hh:mm.*)"
)
_MISSING_MARKS = {"M", "T", "m", "N", "F", "(null)", "(none)", "(blank)", "(missing)", "[]", "()"}
DIMENSIONLESS = {"1", "1e-3"}  # As the CF conventions write it.


def is_row_of_units(cells: list[str], holds_values: list[bool], is_value: list[bool]) -> bool:
    """Whether the row under the header gives units, and is not a row of data with words for missing values.

    `holds_values` says which columns are numbers or dates further down, and `is_value` which of `cells` are.
    """
    above_values = [
        cell for cell, holds in zip(cells, holds_values, strict=True) if holds and cell.strip("-")
    ]
    units = [cell for cell in above_values if _UNIT.fullmatch(cell)]
    numbers = {cell for cell, is_typed in zip(cells, is_value, strict=True) if is_typed}
    if numbers and (len(set(units)) < 2 or not numbers <= DIMENSIONLESS):
        return False
    # "m" and "-" could mark missing values, but not in a row that says nothing else.
    said = set(filter(None, cells))
    is_bare = any(holds_values) and said <= {"m", "-"} and ("m" in units or "" in cells) and bool(said)
    is_clear = is_bare or not _MISSING_MARKS.issuperset(units)
    return is_clear and 3 * len(units) >= len(above_values)
