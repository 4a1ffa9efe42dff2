"""`shardwalk estimate`, which sizes a job from counts or from a sample of its files."""

import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from shardwalk._native import NO_ROW
from shardwalk.cluster.ip_list import Cluster, Role
from shardwalk.config.loading import find_config, load_config
from shardwalk.config.schema import Schema
from shardwalk.config.settings import Config
from shardwalk.data.sources import inputs_of
from shardwalk.errors import UserError
from shardwalk.estimate.machines import Placement, listed_machines, smallest_placement
from shardwalk.estimate.result import (
    Disk,
    Estimate,
    Machine,
    Projection,
    Proposal,
    RolePeak,
    Scaling,
    Size,
)
from shardwalk.graph.admission import second_worker
from shardwalk.graph.size_sample import survey, survey_features
from shardwalk.machine import allowed_cores, allowed_memory
from shardwalk.models.features.catalogues import Catalogues
from shardwalk.models.registry import model_named, model_of, validate
from shardwalk.parallel import Pool
from shardwalk.sizing.graph_size import CatalogueSize, GraphSize, RelationSize
from shardwalk.sizing.job_footprint import Deployment, JobFootprint
from shardwalk.units import count_text

_MAX_EDGES = 10**15
_MAX_ID_DIGITS = 20
_USUAL_CORES, _CLUSTER_SIZES = 32, (1, 2, 4, 16, 64)


def estimate(
    *,
    conf: str | None = None,
    overrides: tuple[str, ...] = (),
    edges: int | None = None,
    nodes: int | None = None,
    dim: int | None = None,
    model: str | None = None,
    weighted: bool = False,
    graph_servers: int | None = None,
    param_servers: int | None = None,
    workers: int | None = None,
    ip_config: Path | None = None,
    memory: int | None = None,
    cores: int | None = None,
    gbit: float = 10,
) -> Estimate:
    """Size a job. With `conf`, whatever else is given replaces what the config and files say."""
    config = _config(conf, overrides, dim, model)
    cluster = Cluster.read(ip_config) if ip_config else None
    on = _deployment(config, cluster, graph_servers, param_servers, workers, memory)
    on = replace(on, cores=cores or on.cores)
    _check_counts(conf, edges, nodes)
    graph, basis = graph_size(config, bool(conf), edges, nodes)
    if weighted:
        relations = {name: replace(one, weighted=True) for name, one in graph.relations.items()}
        graph = replace(graph, relations=relations)
    if config.min_count > 1:
        basis += " This is before min_count, so the job will need less."

    job = footprint_of(config, graph, on)
    placement = listed_machines(job, cluster) if cluster else Placement.on_one_machine(job)
    smallest = smallest_placement(job, memory) if memory else None
    if smallest and not (cluster or graph_servers or workers or param_servers is not None):
        placement = smallest
    return _result(placement, basis, memory, smallest, _scaling(job, cores or _USUAL_CORES, gbit))


def graph_size(
    config: Config,
    from_files: bool,
    edges: int | None = None,
    nodes: int | None = None,
    most_edges: int | None = None,
) -> tuple[GraphSize, str]:
    """Return the graph's size, and a sentence that says what it was taken from."""
    graph, basis = _sampled(config, most_edges) if from_files else _assumed(config)
    if edges or nodes:
        graph = graph.scaled(edges or graph.edges, nodes or graph.nodes)
        basis += " The totals are those given." * from_files
    return graph, basis


def footprint_of(
    config: Config, graph: GraphSize, on: Deployment, mapped: bool = False
) -> JobFootprint:
    """Estimate what the config's model costs on a graph of this size."""
    return model_of(config).footprint(config, graph, on, mapped)


def _config(
    conf: str | None, overrides: tuple[str, ...], dim: int | None, model: str | None
) -> Config:
    """Load the config, or with only counts make one up that has a single relation."""
    spec = model_named((model or "metapath2vec").lower(), "--model")
    chosen = {"embed_size": dim, "model": model}
    overrides = (*overrides, *(f"{key}={value}" for key, value in chosen.items() if value))
    if conf:
        return load_config(find_config(conf), overrides, validate)
    relation = "user2item" if spec.walks.follows_metapaths else "node2node"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "counts.yaml")
        encoder = "encoder: unread.py:Encoder\n" * ("encoder" in spec.keys)
        path.write_text(f"model: metapath2vec\netype2files: {{{relation}: edges}}\n{encoder}")
        return load_config(path, overrides, validate)


def _check_counts(conf: str | None, edges: int | None, nodes: int | None) -> None:
    if not (conf or (edges and nodes)):
        missing = "--nodes" if edges else "--edges" if nodes else "the graph"
        remedy = "Pass --conf, or counts such as --edges 10B --nodes 20M --dim 64."
        raise UserError("estimate", f"{missing} is not given", remedy)
    for flag, count, most in (("--edges", edges, _MAX_EDGES), ("--nodes", nodes, NO_ROW - 1)):
        if count and count > most:
            raise UserError(flag, f"the limit is {most:,}", "Check the count.")
    if edges and nodes and nodes > 2 * edges:
        cause = f"{edges:,} edges cannot join {nodes:,} nodes"
        raise UserError("--nodes", cause, "Count only nodes that have an edge.")


def _deployment(
    config: Config,
    cluster: Cluster | None,
    graph_servers: int | None,
    param_servers: int | None,
    workers: int | None,
    memory: int | None,
) -> Deployment:
    if cluster:
        if graph_servers or param_servers is not None:
            remedy = "Leave out --graph_servers and --param_servers."
            raise UserError(cluster.path, "the list already says which servers there are", remedy)
        listed = Counter(member.role for member in cluster.members)
        graph_servers, param_servers = listed[Role.GRAPH], listed[Role.PARAMETERS]
        workers = workers or listed[Role.WORKER]
    on = Deployment(
        graph_servers or 1,
        1 if param_servers is None else param_servers,
        workers or 1,
        allowed_cores(),
        memory or allowed_memory(),
        one_machine=cluster is None,
    )
    if on.workers > 1 and not on.param_servers:
        raise second_worker(
            cluster.path if cluster else "--param_servers 0", f"{on.workers} are given"
        )
    if on.graph_servers > config.shard_num:
        cause = f"{config.shard_num} virtual shards cannot fill {on.graph_servers} graph servers"
        raise UserError("shard_num", cause, "Raise it, or use fewer graph servers.")
    return on


def _sampled(config: Config, most_edges: int | None) -> tuple[GraphSize, str]:
    inputs = inputs_of(config, whole=True)
    with Pool(config.thread_count) as pool:
        found = survey(inputs, config.symmetry, pool, most_edges)
    size = replace(found.size, features=survey_features(inputs.features.values(), config))
    size = replace(size, catalogues=_catalogue_size(config, size))
    if found.edges_read == size.edges:
        return size, "Counted in the files."
    return size, (
        f"Projected from the first {count_text(found.edges_read)} edges. "
        "Nodes are the least sure: pass --nodes if you know them."
    )


def _catalogue_size(config: Config, graph: GraphSize) -> CatalogueSize:
    rows = array_bytes = extra_rows = 0
    for name, table in Catalogues.read(config).tables.items():
        texts = [table.ids, *(column.texts for column in table.columns)]
        rows += len(table.ids)
        array_bytes += sum(one.text.nbytes + one.offsets.nbytes for one in texts)
        array_bytes += sum(one.numbers.nbytes + one.counts.nbytes for one in table.columns)
        extra_rows += max(0, len(table.ids) - graph.types[name])
    return CatalogueSize(rows, array_bytes, extra_rows)


def _assumed(config: Config) -> tuple[GraphSize, str]:
    """Return the proportions that cost the most, to be scaled to the counts that are given."""
    schema = Schema.of(config)
    relations = dict.fromkeys(schema.relations, RelationSize(1, weighted=False))
    types = dict.fromkeys(schema.types, 1)
    graph = GraphSize(types, relations, config.symmetry, _MAX_ID_DIGITS)
    return graph, "Assumes 64-bit ids, types of equal size and no skew. Real data needs less."


def _result(
    placement: Placement,
    basis: str,
    memory: int | None,
    smallest: Placement | None,
    scaling: Scaling | None,
) -> Estimate:
    job = placement.job
    on, graph = job.on, job.graph
    aggregators = sum(roles["aggregator"] for roles in placement.hosts.values())
    roles = {
        "graph_server": RolePeak(on.graph_servers, job.graph_server),
        "param_server": RolePeak(on.param_servers, job.param_server if on.param_servers else 0),
        "aggregator": RolePeak(aggregators, job.aggregator if aggregators else 0),
        "worker": RolePeak(on.workers, job.worker),
        "infer": RolePeak(1, job.infer),
    }
    return Estimate(
        model=job.config.model,
        dim=job.config.embed_size,
        edges=graph.edges,
        stored_edges=graph.stored_edges,
        nodes=graph.nodes,
        basis=basis,
        **roles,
        total_bytes=sum(role.count * role.peak_bytes for role in roles.values()),
        one_process_bytes=job.one_process,
        machines=_machines(placement),
        disk=Disk(
            spill_bytes=job.shard.spill,
            cache_bytes=job.shard.at_rest if job.config.cache_dir else 0,
            checkpoint_bytes=job.checkpoints_at_once,
            output_bytes=job.output * (2 + job.config.keep_outputs),
        ),
        projection=Projection(
            on.cores, round(job.load_seconds), round(job.train_seconds), job.wire_bytes
        ),
        scaling=scaling,
        memory_bytes=memory,
        proposal=Proposal(_machines(smallest), smallest.ip_list) if smallest else None,
        remedy=job.worker_remedy if memory else "",
    )


def _scaling(job: JobFootprint, cores: int, gbit: float) -> Scaling | None:
    job, sizes = replace(job, on=replace(job.on, cores=cores)), list[Size]()
    for machines in _CLUSTER_SIZES:
        if (scaled := job.scaled_out(machines, gbit * 1e9 / 8)) is None:
            return None
        efficiency = sizes[0].train_seconds / scaled.seconds / machines if sizes else 1.0
        sizes.append(
            Size(machines, scaled.seconds, efficiency, scaled.limit, scaled.bytes_per_pair)
        )
    return Scaling(cores, gbit, job.on.memory, sizes)


def _machines(placement: Placement) -> list[Machine]:
    return [
        Machine(host, dict(roles), placement.peak(roles)) for host, roles in placement.hosts.items()
    ]
