"""Parses the conditions of the `where` key, such as `event=buy and quantity>0`."""

import re
from dataclasses import dataclass

from shardwalk._native import Comparison
from shardwalk.errors import UserError, excerpt

_CONDITION = re.compile(r"\s*([^=!<>\s][^=!<>]*)(!=|<=|>=|==|=|<|>)\s*([^=>\s].*)")
# A joining word or mark counts only outside quotes, and only before another condition.
_JOINT = re.compile(
    r"""[=<>]\s*(?:"[^"]*"|'[^']*')"""
    r"|(\s(?:and|or)\s|&&|\|\||[,;]|\s[&|]\s)(?=[^=<>,;]{1,200}[=<>])",
    re.IGNORECASE,
)
_FORM = "Write conditions such as `event=buy and quantity>0`, with =, !=, <, <=, > or >=."


@dataclass(frozen=True)
class Condition:
    column: str
    """A name, or a position from 1."""
    sign: str
    value: str

    @property
    def comparison(self) -> Comparison:
        return Comparison(self.sign, self.value)

    def __str__(self) -> str:
        """The text that parses back to this condition."""
        quote = "'" if '"' in self.value else '"'
        word = r"(?!(?i:and|or)\b)[\w.+/:#-]+"
        is_plain = re.fullmatch(f"{word}( {word})*", self.value)
        return self.column + self.sign + (self.value if is_plain else quote + self.value + quote)


def parse_where(text: str, place: str = "where") -> tuple[Condition, ...]:
    """Returns the conditions, all of which a row must meet."""
    pieces, begin = [], 0
    for joint in _JOINT.finditer(text):
        if not joint[1]:
            continue
        if joint[1].strip().lower() in ("or", "||", "|"):
            remedy = "A row must meet every condition. Use != or a relation for each value."
            raise UserError(place, f"{excerpt(text)} has an `or`", remedy)
        pieces.append(text[begin : joint.start()])
        begin = joint.end()
    return tuple(_condition(piece, place) for piece in [*pieces, text[begin:]]) if text else ()


def _condition(text: str, place: str) -> Condition:
    if not (match := _CONDITION.fullmatch(text)):
        raise UserError(place, f"{excerpt(text)} is not a condition", _FORM)
    value = match[3].strip()
    if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
        value = value[1:-1]
    condition = Condition(match[1].strip(), match[2].replace("==", "="), value)
    try:
        Comparison(condition.sign, value)
    except ValueError:
        cause = f"{excerpt(text)} asks for the order of text"
        remedy = f"Use {condition.sign} with a number, or with a date such as 2024-01-31."
        raise UserError(place, cause, remedy) from None
    return condition
