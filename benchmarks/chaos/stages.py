"""Puts loading, or one model's training, through storm after storm."""

import itertools
import shutil
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from chaos import roles
from chaos.storm import Storm, run_to_end, write_config

# A ranking model repeats a broken step from its start, so no storm may change its vectors.
RANKING = {model: {"compression": "none"} for model in ("als", "lightgcn", "auto")}
# From a spectral start, the communities would be found even if all training were lost.
MODELS = RANKING | {
    "metapath2vec": {"epochs": 8, "spectral_start": False},
    "decoupled_gcn": {"epochs": 4},
}
STAGES = ("loading", *MODELS)


@dataclass
class Outcome:
    fired: Counter[str] = field(default_factory=Counter)
    runs: int = 0
    """The loads or the jobs that were checked."""
    repeated_pushes: int = 0


def run_stage(stage: str, faults: int, seed: int) -> Outcome:
    """Fire that many faults. The folder of a storm that fails a check is kept."""
    scratch, outcome = Path(tempfile.mkdtemp(prefix=f"chaos-{stage}-")), Outcome()
    if stage == "decoupled_gcn":
        roles.IMPORTED.append("shardwalk.models.gnn.trainer")
    model, calm = (
        stage if stage in MODELS else "metapath2vec",
        scratch if stage in RANKING else None,
    )
    if calm:
        write_config(calm, model=model, **MODELS[model])
        run_to_end(calm, "run")
    for number in itertools.count(seed):
        if (left := faults - outcome.fired.total()) <= 0:
            break
        (folder := scratch / f"storm-{number}").mkdir()
        with Storm(folder, number, model=model, **MODELS[model]) as storm:
            while storm.fired.total() < left and not storm.is_done:
                storm.strike() if stage in MODELS else storm.strike_a_load()
                outcome.runs += stage not in MODELS
            if stage in MODELS:
                storm.finish(calm)
                outcome.runs += 1
        outcome.fired += storm.fired
        outcome.repeated_pushes += sum(proxy.repeated_pushes for proxy in storm.proxies)
        print(f"{stage}: {outcome}", file=sys.stderr)
    shutil.rmtree(scratch)
    return outcome
