"""Seeded faults against the toy shop on 3 + 2 + 2 processes, divided among the STAGES."""

import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import click
from measure import print_header, print_row

from chaos.stages import STAGES, run_stage
from chaos.storm import WEIGHTS


@click.command(help=__doc__)
@click.argument("stages", nargs=-1, type=click.Choice(STAGES))
@click.option("--faults", default=1000)
@click.option("--seed", default=0)
@click.option("--at_once", default=3, help="Stages mostly wait, so several can share the cores.")
def main(stages: tuple[str, ...], faults: int, seed: int, at_once: int) -> None:
    stages, started = stages or STAGES, time.monotonic()
    each, context = math.ceil(faults / len(stages)), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(at_once, context, max_tasks_per_child=1) as pool:
        running = [pool.submit(run_stage, stage, each, seed) for stage in stages]
    if failures := [error for future in running if (error := future.exception())]:
        raise BaseExceptionGroup("these stages failed", failures)
    outcomes = [future.result() for future in running]
    rows = {fault: [one.fired[fault] for one in outcomes] for fault in WEIGHTS}
    rows["All faults"] = [one.fired.total() for one in outcomes]
    rows["Loads or jobs checked"] = [one.runs for one in outcomes]
    print_header("Fault", *stages, "All")
    for name, counts in rows.items():
        print_row(name, *counts, sum(counts))
    repeats, seconds = sum(one.repeated_pushes for one in outcomes), time.monotonic() - started
    print(f"\nIt took {seconds:.0f} s. Repeated pushes: {repeats}, and none was applied twice.")


main()
