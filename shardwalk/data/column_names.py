"""Says what a column's name means. Every table that we read shares this vocabulary."""

import re
from collections.abc import Sequence

SOURCE_NAMES = {"source", "src", "from", "head", "subject", "follower", "sender", "citing"}
DESTINATION_NAMES = {
    *("destination", "dest", "dst", "target", "tgt", "to", "tail", "object"),
    *("followee", "followed", "receiver", "recipient", "cited"),
}
# Beside a node's own column, each of these names another node of the same type.
PEER_NAMES = {"friend", "neighbor", "neighbour", "contact", "followee", "follower", "following"}
USER_NAMES = {
    *("user", "u", "customer", "cust", "client", "visitor", "member", "account", "buyer"),
    *("shopper", "reviewer", "listener", "viewer", "reader", "household", "用户"),
}
ITEM_NAMES = {
    *("item", "i", "product", "prod", "sku", "asin", "isbn", "stock", "stockcode", "article"),
    *("movie", "film", "video", "track", "song", "artist", "book", "game", "business", "商品"),
}
# A name in the first set wins over one in the second, and so on.
WEIGHT_NAMES = (
    {"weight", "weights", "w", "edgeweight"},
    {"count", "cnt", "rating", "score", "value"},
    {
        *("n", "counts", "ratings", "quantity", "qty", "stars", "overall", "strength", "freq"),
        *("frequency", "plays", "listens", "clicks", "views", "visits", "purchases"),
        *(f"{what}count" for what in ("play", "listen", "click", "view", "visit", "purchase")),
        *(f"num{what}" for what in ("plays", "listens", "clicks", "views", "visits", "purchases")),
    },
)
OUTCOME_NAMES = {
    *("label", "outcome", "click", "clicked", "clk", "conversion", "converted", "purchase"),
    *("purchased", "bought", "like", "liked"),
}
TYPE_NAMES = {"type", "ntype", "nodetype"}
NODE_NAMES = {"id", "node"}
# The column that a labels file or a names file gives each id, with the best names first.
VALUE_NAMES = {
    "label": ({"label", "labels"}, {"class", "category", "y", "target", "group", "community"}),
    "name": ({"name"}, {"title"}, {"label", "description"}),
}
KNOWN_NAMES = {
    name
    for names in (
        *(SOURCE_NAMES, DESTINATION_NAMES, USER_NAMES, ITEM_NAMES, TYPE_NAMES, NODE_NAMES),
        *(*WEIGHT_NAMES, {"timestamp", "predicate", "label", "class", "name", "title", "friend"}),
    )
    for name in names
    if len(name) > 1
}

_TIME_WORDS = {"ts", "dt", "date", "datetime", "day", "time", "timestamp", "at"}
_ID_WORDS = {"id", "ids", "idx", "index", "key", "code", "no", "uuid", "name"}
# RecBole and Neo4j write a column's type after its name.
_TYPE_SUFFIX = re.compile(r"(?<=.):(token|float|int|long|double|string)\w*$|(?<=_ID)\(.*\)$")


def folded(name: str) -> str:
    """The name without its case, or the comment mark that may start a header."""
    return name.lstrip("#%").strip().casefold()


def words(name: str) -> list[str]:
    """`from`, `node` and `id` for `FromNodeId` or `from_node_id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\D)(?=\d)", " ", _TYPE_SUFFIX.sub("", name))
    return re.findall(r"[^\W_]+", spaced.casefold())


def stem(name: str) -> str:
    """`user` for `User ID`, `userId` and `user_id`, and `from` for `FromNodeId`."""
    parts = words(name)
    if len(parts) > 1 and parts[-1] in _ID_WORDS:
        parts.pop()
    return re.sub(r"(?<=.)(node)?(ids?|idx|name)?$", "", "".join(parts), count=1)


def is_id_name(name: str) -> bool:
    return words(name)[-1:] == ["id"] or folded(name) in ("uid", "iid")


def is_time_name(name: str) -> bool:
    parts = words(name)
    return bool(parts) and (parts[-1] in _TIME_WORDS or parts[0] == "timestamp")


def is_weight_name(name: str, rank: int | None = None) -> bool:
    ranks = WEIGHT_NAMES if rank is None else WEIGHT_NAMES[rank : rank + 1]
    return any("".join(words(name)) in names for names in ranks)


def is_outcome_name(name: str) -> bool:
    return re.sub(r"^(is|has|was|did)", "", "".join(words(name))) in OUTCOME_NAMES


def is_index_name(name: str) -> bool:
    """pandas and R write their row numbers in a column that has no name."""
    return bool(re.fullmatch(r"|Unnamed: \d+|__index.*", name))


def is_placeholder(name: str) -> bool:
    """Whether it is what pandas, Spark, Arrow, DuckDB or R calls a column that has no name."""
    return bool(re.fullmatch(r"(_c|f|V|[Cc]ol(umn)?_?)?\d+", name))


def family(name: str) -> set[str] | None:
    """The users' names or the items' names, if the name is one of them."""
    return next((names for names in (USER_NAMES, ITEM_NAMES) if stem(name) in names), None)


def direction(name: str) -> int | None:
    """0 for a name such as `src` or `from_user`, and 1 for one such as `target_id`."""
    parts = words(name)
    if is_time_name(name) or parts[-1:] in (["type"], ["count"]):
        return None
    for end, (names, neo4j) in enumerate([(SOURCE_NAMES, "start"), (DESTINATION_NAMES, "end")]):
        if stem(name) in names or (parts[1:] and parts[0] in {*names, neo4j}):
            return end
        if len(parts) == 2 and parts[1] in names:
            return end
    return None


def noun(name: str) -> str:
    """The kind of node in a name: `user` for `from_user_id` or `user2`, and nothing for `src`."""
    parts = words(name)
    marks = {*SOURCE_NAMES, *DESTINATION_NAMES, *_ID_WORDS, "start", "end", "node", "1", "2"}
    if len(parts) > 1:
        marks |= {"a", "b"}
    kept = stem(" ".join(part for part in parts if part not in marks))
    return "" if kept in marks else kept


def ordered_pair(names: Sequence[str]) -> tuple[int, int] | None:
    """Finds the one pair of names such as `source` and `target`, or `user1` and `user2`."""
    ends = [[at for at, name in enumerate(names) if direction(name) == end] for end in (0, 1)]
    ends = [[at for at in found if is_id_name(names[at])] or found for found in ends]
    if len(ends[0]) == len(ends[1]) == 1:
        return ends[0][0], ends[1][0]
    spelt = {tuple(words(name)): at for at, name in enumerate(names)}
    pairs = [
        (at, spelt[partner])
        for parts, at in spelt.items()
        for first, second in ("12", "ab")
        if len(parts) > 1
        and first in parts
        and (partner := tuple(second if part == first else part for part in parts)) in spelt
    ]
    return pairs[0] if len(pairs) == 1 else None


def names_one_type(names: Sequence[str]) -> bool:
    """Whether a header says that both ends of an edge are nodes of one type."""
    families = [family(name) for name in names]
    if USER_NAMES in families and ITEM_NAMES in families:
        return False
    if pair := ordered_pair(names):
        return noun(names[pair[0]]) == noun(names[pair[1]])
    return USER_NAMES in families and any(stem(name) in PEER_NAMES for name in names)
