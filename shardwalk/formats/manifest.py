"""The manifest of an embeddings folder, which says what the folder holds and who made it."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from shardwalk.config.schema import NodeType
from shardwalk.config.settings import OutputFormat
from shardwalk.errors import UserError
from shardwalk.formats.folders import read_file

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
REPORT = "report.html"
Similarity = Literal["dot", "cosine"]


class EmbeddingsManifest(msgspec.Struct, frozen=True, kw_only=True):
    """docs/formats.md describes each field. A new one needs a default, so that old files open."""

    format_version: int = FORMAT_VERSION
    model: str
    dim: int
    similarity: Similarity
    format: OutputFormat
    fingerprint: str
    job_id: str
    checkpoint: str = ""
    graph: str = ""
    """The fingerprint of the edges alone."""
    new_data: str = ""
    """Names the edges and nodes that `infer` has added since training."""
    edges: dict[str, int]
    rows_left_out: dict[str, int] = {}
    nodes: dict[NodeType, int] = {}
    inferred: dict[NodeType, int] = {}
    """How many of the nodes training never saw."""
    left_out: dict[NodeType, int] = {}
    scores: dict[str, float] = {}
    chosen: dict[str, object] = {}
    """The settings that validation chose."""
    target: str = ""
    """The relation that the vectors rank, if the config names one."""
    reading: dict[str, Any] = {}
    """The keys by which the edges were read, so that later edges can be read alike."""
    fold_ins: dict[str, Any] = {}
    """For each relation, how a source's vector follows from its edges."""
    runs: list[tuple[NodeType, int]] = []
    """For graph4rec's one file, the type and the count of each run of lines."""
    files: dict[str, str] = {}
    """Each file's XXH3-64 checksum."""

    @property
    def file_names(self) -> list[str]:
        """The files that we wrote beside this manifest. No name can leave the folder."""
        return [name for name in self.files if "/" not in name and name not in ("", ".", "..")]


def require_known_format(place: object, version: int, newest_known: int) -> None:
    if version > newest_known:
        cause = f"it has format {version}, and this release reads up to {newest_known}"
        raise UserError(place, cause, "Upgrade Shardwalk.")


def manifest_in(folder: Path) -> EmbeddingsManifest | None:
    """Reads the manifest of exactly this folder, or returns None if it has none of ours."""
    data = read_file(folder / MANIFEST)
    try:
        manifest = msgspec.json.decode(data or b"", type=EmbeddingsManifest)
    except msgspec.DecodeError:
        return None
    require_known_format(folder, manifest.format_version, FORMAT_VERSION)
    return manifest
