"""Writes a loaded run to another folder, with whatever has been folded in."""

from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from shardwalk.config.schema import NodeType, Relation
from shardwalk.config.settings import OutputFormat
from shardwalk.errors import UserError, excerpt, nearest_hint
from shardwalk.formats.embeddings import Vectors, seal, write_embeddings
from shardwalk.formats.histories import HISTORIES, EdgeLists, encode_histories
from shardwalk.formats.publishing import Output
from shardwalk.machine import allowed_cores
from shardwalk.parallel import Pool
from shardwalk.serving.run import LoadedRun


def save_run(run: LoadedRun, folder: Path, form: OutputFormat) -> None:
    """Histories are written only if the run's own folder held them."""
    if form not in get_args(OutputFormat):
        hint = nearest_hint(form, get_args(OutputFormat))
        raise UserError("format", f"{excerpt(form)} is no format", hint)
    output = Output(folder)
    output.check_writable()
    with output.drafting() as draft:
        write_run(run, draft, form)
        output.save(draft)


def write_run(run: LoadedRun, draft: Path, form: OutputFormat) -> None:
    """Fills an empty local folder."""
    manifest = replace(run.manifest, format=form, files={})
    pieces = [Vectors(NodeType(name), one.ids, one.values) for name, one in run.nodes.items()]
    pieces += [
        Vectors(NodeType(name), one.ids, one.values, relation=relation)
        for (name, relation), one in run.by_relation.items()
    ]
    files, inferred = dict(run.side_files), dict(manifest.inferred)
    for name, nodes in run.nodes.items():
        if nodes.added:
            files[f"{name}.inferred"] = files.get(f"{name}.inferred", b"") + nodes.added.ids.lines()
            inferred[NodeType(name)] = inferred.get(NodeType(name), 0) + len(nodes.added)
    if HISTORIES in files and run.recent:
        files[HISTORIES] = encode_histories(_all_edges(run))
    with Pool(allowed_cores()) as pool:
        written = write_embeddings(draft, manifest, pieces, pool)
        for name, content in files.items():
            (draft / name).write_bytes(content)
        # Vectors that have been folded in may have seen held-out edges.
        graph = "" if run.recent else manifest.graph
        seal(draft, replace(written, graph=graph, inferred=inferred, left_out=manifest.left_out))


def _all_edges(run: LoadedRun) -> dict[str, EdgeLists]:
    found = {}
    for name, histories in run.aligned(run.edges or {}).items():
        relation = Relation.parse(name)
        whole = histories.followed_by(run.recent[name]) if name in run.recent else histories
        sources = run.nodes[relation.source].ids.take(whole.sources)
        found[name] = EdgeLists(sources, run.nodes[relation.destination].ids, whole.lists)
    return found
