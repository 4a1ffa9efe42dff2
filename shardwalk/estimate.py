"""The memory calculator."""

import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec

from graph_server.sources import inputs_of
from graph_server.survey import survey
from shardwalk_core.cluster import Cluster, Role
from shardwalk_core.config import find_config, load_config
from shardwalk_core.errors import UserError
from shardwalk_core.graph_size import GraphSize, RelationSize
from shardwalk_core.job_footprint import Deployment, JobFootprint
from shardwalk_core.machine import allowed_cores, allowed_memory
from shardwalk_core.parallel import Pool
from shardwalk_core.schema import Schema
from shardwalk_core.settings import Config
from shardwalk_core.units import size_text

_LONGEST_INTEGER_ID = 20


class RolePeak(msgspec.Struct, frozen=True):
    count: int
    peak_bytes: int


class Estimate(msgspec.Struct, frozen=True):
    graph_server: RolePeak
    param_server: RolePeak
    worker: RolePeak
    infer: RolePeak
    total_bytes: int

    def __str__(self) -> str:
        names = ("graph_server", "param_server", "worker", "infer")
        return "\n".join(
            f"{getattr(self, n).count} {n}: {size_text(getattr(self, n).peak_bytes)} a process"
            for n in names
        )


def estimate(
    *,
    conf: str | None,
    overrides: tuple[str, ...],
    edges: int | None,
    nodes: int | None,
    dim: int | None,
    model: str | None,
    weighted: bool,
    graph_servers: int | None,
    param_servers: int | None,
    workers: int | None,
    ip_config: Path | None,
    memory: int | None,
) -> Estimate:
    chosen = {"embed_size": dim, "model": model}
    overrides = (*overrides, *(f"{key}={value}" for key, value in chosen.items() if value))
    if conf:
        config = load_config(find_config(conf), overrides)
        with Pool(allowed_cores()) as pool:
            graph = survey(inputs_of(config), config.symmetry, pool).size
        graph = graph.scaled(edges or graph.edges, nodes or graph.nodes)
    elif edges and nodes:
        config = _bare_config(overrides)
        schema = Schema.of(config)
        relations = dict.fromkeys(schema.relations, RelationSize(1, weighted))
        unit = GraphSize(dict.fromkeys(schema.types, 1), relations, True, _LONGEST_INTEGER_ID)
        graph = unit.scaled(edges, nodes)
    else:
        raise UserError(
            "estimate", "the graph is not given", "Pass --conf, or --edges and --nodes."
        )
    ps = 1 if param_servers is None else param_servers
    on = Deployment(
        graph_servers or 1, ps, workers or 1, allowed_cores(), memory or allowed_memory()
    )
    if ip_config:
        gs, ps, listed = (len(Cluster.read(ip_config).of(role)) for role in Role)
        on = replace(on, graph_servers=gs, param_servers=ps, workers=listed or on.workers)
    job = JobFootprint(config, graph, on)
    graph_server = RolePeak(on.graph_servers, job.graph_server)
    param_server = RolePeak(on.param_servers, job.param_server)
    roles = graph_server, param_server, RolePeak(on.workers, job.worker), RolePeak(1, job.infer)
    return Estimate(*roles, sum(role.count * role.peak_bytes for role in roles))


def _bare_config(overrides: tuple[str, ...]) -> Config:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "counts.yaml")
        path.write_text("model: metapath2vec\netype2files: {user2item: edges}\n")
        return load_config(path, overrides)
