"""Tell whether two spellings of units mean the same, as `m s-1` and `meters/second` do."""

import functools
import re
from collections import Counter

_SYMBOLS = {
    word: symbol
    for symbol, words in {
        "": "1 none unitless dimensionless",
        "%": "percent",
        "K": "kelvin degk deg_k degree_k degrees_k degreek degree_kelvin degrees_kelvin",
        "degC": "celsius °c degc deg_c degree_c degrees_c degreec degree_celsius degrees_celsius",
        "degree": "° deg degree degree_n degrees_n degree_north degrees_north "
        "degree_e degrees_e degree_east degrees_east",
        "rad": "radian",
        "m": "meter metre",
        "km": "kilometer kilometre",
        "cm": "centimeter centimetre",
        "mm": "millimeter millimetre",
        "um": "µm μm micron micrometer micrometre",
        "nm": "nanometer nanometre",
        "s": "sec second",
        "ms": "msec millisecond",
        "min": "minute",
        "h": "hr hour",
        "d": "day",
        "g": "gram",
        "kg": "kilogram",
        "Pa": "pascal",
        "hPa": "hpa hectopascal mb mbar millibar",
        "dbar": "decibar",
        "V": "volt",
        "W": "watt",
        "Hz": "hz hertz",
        "dBZ": "dbz",
    }.items()
    for word in words.split()
}
_FACTOR = re.compile(r"(/?)[\s.*]*(?:([^\W\d]+|°\w?|%)(?:(?:\*\*|\^)?([-+]?\d{1,3}))?|([^\s.*/]+))")


def same_units(first: str, second: str) -> bool:
    return first == second or _powers(first) == _powers(second)


@functools.lru_cache(maxsize=256)
def _powers(units: str) -> dict[str, int]:
    """The power of each symbol in a product. What is not understood stands for itself."""
    units = re.sub(r"(?i)\b(deg(?:rees?)?) +", r"\1_", units).replace(" per ", "/")
    powers = Counter[str]()
    for divides, word, power, other in _FACTOR.findall(units):
        powers[_symbol(word or other)] += int(power or 1) * (-1 if divides else 1)
    return {symbol: power for symbol, power in powers.items() if symbol and power}


def _symbol(word: str) -> str:
    """Return the usual symbol for a word. Case counts in a symbol, such as mV or MOhm, but not in a word."""
    lower, is_short = word.lower(), len(word) <= 3
    singular = lower if is_short else lower.removesuffix("s")
    is_word = not is_short and (word.islower() or word.isupper() or word.istitle())
    return _SYMBOLS.get(lower, _SYMBOLS.get(singular, singular if is_word else word))
