"""Holds the results of `shardwalk eval`, and shows them as JSON or as text."""

import msgspec

BASELINES = {
    "popularity": "most popular",
    "recent_popularity": "popular now",
    "item_to_item": "item to item",
}


class Ranking(msgspec.Struct, frozen=True, kw_only=True):
    """The quality of some top-k lists, averaged over their queries."""

    recall: float
    ndcg: float
    hit_rate: float
    coverage: float
    """The share of the items that are in any list."""
    queries: int


class Baseline(Ranking, frozen=True, kw_only=True):
    """The lists of a method that needs no training."""

    vectors_recall: float
    """The vectors' recall on the same queries, which for a slow baseline are a sample."""


class DegreeGroup(msgspec.Struct, frozen=True):
    """The queries that have about so many training edges."""

    least: int
    most: int
    queries: int
    recall: float
    baselines: dict[str, float]

    @property
    def label(self) -> str:
        return f"{self.least:,}" + f" to {self.most:,}" * (self.most > self.least)


class ItemGroup(msgspec.Struct, frozen=True):
    """The held-out edges whose destinations have about so many training edges."""

    degree: str
    edges: int
    recall: float
    share_of_lists: float
    """The share of all the places in the lists that such destinations take."""


class EdgeScores(Ranking, frozen=True, kw_only=True):
    """How well the vectors rank one relation's held-out edges."""

    etype: str
    k: int
    link_auc: float | None
    queries_without_vector: int
    items_without_vector: int
    pairs_in_training: int
    baselines: dict[str, Baseline]
    by_degree: list[DegreeGroup]
    by_item_degree: list[ItemGroup]

    @property
    def _headline(self) -> str:
        return (
            f"Recall@{self.k} {self.recall:.4f}, NDCG@{self.k} {self.ndcg:.4f}, "
            f"hit rate@{self.k} {self.hit_rate:.4f}, on {self.etype} for {self.queries:,} nodes"
        )

    @property
    def summary(self) -> str:
        baselines = (
            f"{BASELINES[name]} {one.recall:.4f}" + " on a sample" * (one.queries < self.queries)
            for name, one in self.baselines.items()
        )
        return f"{self._headline}. Recall with no training: {', '.join(baselines)}"

    def __str__(self) -> str:
        lines = [self._headline, f"{'':16}  recall    NDCG  hit rate  coverage"]
        rows = {"vectors": self} | {BASELINES[name]: one for name, one in self.baselines.items()}
        for name, one in rows.items():
            figures = f"{one.recall:8.4f}{one.ndcg:8.4f}{one.hit_rate:10.4f}{one.coverage:10.1%}"
            if isinstance(one, Baseline) and one.queries < self.queries:
                figures += (
                    f"  on {one.queries:,} nodes, where vectors recall {one.vectors_recall:.4f}"
                )
            lines.append(f"  {name:14}{figures}")
        names = "".join(f"{BASELINES[name]:>14}" for name in self.baselines)
        lines.append(f"{'Recall by degree':20}  nodes  vectors{names}")
        for group in self.by_degree:
            others = (
                f"{group.baselines[n]:14.4f}" if n in group.baselines else f"{'-':>14}"
                for n in self.baselines
            )
            lines.append(
                f"  {group.label:16}{group.queries:9,}{group.recall:9.4f}{''.join(others)}"
            )
        if len(self.by_item_degree) > 1:
            lines.append(f"{'By item degree':20}  edges   recall  share of lists")
            for items in self.by_item_degree:
                figures = f"{items.edges:9,}{items.recall:9.4f}{items.share_of_lists:16.1%}"
                lines.append(f"  {items.degree:16}{figures}")
        if self.link_auc is not None:
            lines.append(f"Link AUC {self.link_auc:.4f}")
        if self.queries_without_vector or self.items_without_vector:
            lines.append(
                f"With no vector, and so counted as misses: {self.queries_without_vector:,} of "
                f"the held-out sources and {self.items_without_vector:,} of their destinations"
            )
        return "\n".join(lines)


class LabelScores(msgspec.Struct, frozen=True):
    """How well a linear classifier predicts labels from the vectors."""

    micro_f1: float
    macro_f1: float
    nodes: int
    nodes_without_vector: int

    def __str__(self) -> str:
        return (
            f"Labels: micro-F1 {self.micro_f1:.4f}, macro-F1 {self.macro_f1:.4f}, for "
            f"{self.nodes:,} nodes, and {self.nodes_without_vector:,} more have no vector"
        )


class Scores(msgspec.Struct, frozen=True):
    """Everything that `eval` measured."""

    edges: EdgeScores | None = None
    labels: LabelScores | None = None
    recalls: dict[int, float] = {}
    """The recall at other lengths of list, for comparing with a run that had another `eval.k`."""
    curves: dict[str, list[float]] = {}
    """The recall at each length of list up to `eval.k`, for the vectors and each baseline."""

    def as_json(self) -> dict[str, object]:
        """The scores on edges stand at the top."""
        labels = {"labels": self.labels} if self.labels else {}
        return msgspec.to_builtins(
            (msgspec.structs.asdict(self.edges) if self.edges else {}) | labels
        )

    @property
    def headline(self) -> dict[str, float]:
        """The few figures that a manifest keeps."""
        figures = {"micro_f1": self.labels.micro_f1} if self.labels else {}
        if edges := self.edges:
            figures |= {
                f"{name}@{edges.k}": getattr(edges, name) for name in ("recall", "ndcg", "hit_rate")
            }
        return figures

    @property
    def comparable(self) -> dict[str, tuple[float, int]]:
        """The scores that the gate compares, each with the number of cases that it is a mean of."""
        found = {"micro_f1": (self.labels.micro_f1, self.labels.nodes)} if self.labels else {}
        if edges := self.edges:
            recalls = self.recalls | {edges.k: edges.recall}
            found |= {f"recall@{k}": (recall, edges.queries) for k, recall in recalls.items()}
        return found

    @property
    def summary(self) -> str:
        parts = (self.edges and self.edges.summary, self.labels)
        return "\n".join(str(part) for part in parts if part)

    def __str__(self) -> str:
        return "\n".join(str(part) for part in (self.edges, self.labels) if part)
