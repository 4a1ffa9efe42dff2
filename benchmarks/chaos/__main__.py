"""Job after job of the toy shop on 3 + 2 + 2 processes, until so many faults have fired."""

import itertools
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import click
from measure import print_header, print_row

from chaos.storm import WEIGHTS, Storm, run_to_end, write_config

# A ranking model repeats a broken step from its start, so no storm may change its vectors.
RANKING = {model: {"compression": "none"} for model in ("als", "lightgcn", "auto")}
MODELS = RANKING | {"metapath2vec": {"epochs": 8}, "decoupled_gcn": {"epochs": 6}}
STAGES = ("loading", *MODELS)
LOADS_A_JOB = 10


@click.command(help=__doc__)
@click.argument("stages", nargs=-1, type=click.Choice(STAGES))
@click.option("--faults", default=1000)
@click.option("--seed", default=0)
def main(stages: tuple[str, ...], faults: int, seed: int) -> None:
    fired = {stage: Counter[str]() for stage in stages or STAGES}
    repeats, started, jobs = 0, time.monotonic(), Counter[str]()
    # It stays if a check fails.
    scratch = Path(tempfile.mkdtemp(prefix="chaos-"))
    for job in itertools.count(seed):
        if sum(one.total() for one in fired.values()) >= faults:
            break
        stage = min(fired, key=lambda stage: fired[stage].total())
        model = "metapath2vec" if stage == "loading" else stage
        folder, calm = scratch / f"{stage}-{job}", scratch / model if model in RANKING else None
        folder.mkdir()
        if calm and not calm.exists():
            calm.mkdir()
            write_config(calm, model=model, **MODELS[model])
            run_to_end(calm, "run")
        with Storm(folder, job, model=model, **MODELS[model]) as storm:
            if stage == "loading":
                for _ in range(LOADS_A_JOB):
                    storm.strike_a_load()
            else:
                while not storm.is_done:
                    storm.strike()
                storm.finish(calm)
        assert storm.fired, f"no fault fired in {folder}"
        shutil.rmtree(folder)
        fired[stage] += storm.fired
        jobs[stage] += LOADS_A_JOB if stage == "loading" else 1
        repeats += sum(proxy.repeated_pushes for proxy in storm.proxies)
        print(
            f"{time.monotonic() - started:.0f} s: {storm.fired.total()} in {stage}", file=sys.stderr
        )
    shutil.rmtree(scratch)
    print_header("Fault", *fired, "All")
    for fault in WEIGHTS:
        counts = [one[fault] for one in fired.values()]
        print_row(fault, *counts, sum(counts))
    totals = [one.total() for one in fired.values()]
    print_row("All", *totals, sum(totals))
    print(
        f"\n{jobs.pop('loading', 0)} loads and {jobs.total()} jobs took "
        f"{time.monotonic() - started:.0f} s. "
        f"{repeats} pushes came twice, and none was applied twice."
    )


main()
