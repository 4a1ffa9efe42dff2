"""Reads the numbers that launchers pass in environment variables."""

import os

from shardwalk.errors import UserError, excerpt


def whole_number(name: str, default: str | None = None) -> int:
    text = os.environ.get(name, "").strip() or default
    if text is None:
        raise UserError(name, "this variable is not set", "Set it, or pass the id as a flag.")
    if not (text.isascii() and text.isdecimal() and len(text) < 7):
        cause = f"{excerpt(text)} is not a whole number"
        raise UserError(name, cause, "Correct or unset the variable.")
    return int(text)
