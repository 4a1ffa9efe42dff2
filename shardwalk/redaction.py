"""Hides the secrets that a URL can carry, so that no log, error or report repeats them."""

import re

_URL = re.compile(r"(?<![\w+.-])([A-Za-z][\w+.-]*://)(\S+)")
# A password may hold an unescaped `@` or `/`. A bare token may stand in the user's place.
_CREDENTIALS = re.compile(r"^(?:[^/?#:]*:(?!\d+(?:/|$))[^?]*|[^/?#]*)@")
_QUERY_VALUE = re.compile(r"(?<==)[^&]+?(?=&|[.,:;)'\"]*$)")


def without_secrets(text: str) -> str:
    """Replaces the credentials and the query's values in each URL of the text with `***`."""
    return _URL.sub(lambda url: url[1] + _redacted(url[2]), text)


def _redacted(after_scheme: str) -> str:
    location, mark, query = _CREDENTIALS.sub("***@", after_scheme).partition("?")
    # A chained URL, such as zip://a.tsv::https://host/b.zip, holds another.
    return without_secrets(location) + mark + _QUERY_VALUE.sub("***", query)
