"""Job after job of the toy shop on 2 + 2 + 2 processes, until so many faults have fired."""

import itertools
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

import click
from measure import print_header, print_row

from chaos.storm import Storm

MODELS, EPOCHS = ("decoupled_gcn", "als", "metapath2vec"), 150


@click.command(help=__doc__)
@click.option("--faults", default=200)
@click.option("--seed", default=0)
def main(faults: int, seed: int) -> None:
    fired, repeats, started = Counter[str](), 0, time.monotonic()
    for job, model in enumerate(itertools.cycle(MODELS)):
        # It stays if a check fails.
        folder = Path(tempfile.mkdtemp(prefix="chaos-"))
        with Storm(folder, model, EPOCHS, seed + job) as storm:
            while not storm.is_done and storm.fired.total() < faults / len(MODELS):
                storm.strike()
            assert storm.finish() == {"user": 480, "item": 320}, f"a node is lost in {folder}"
        assert not any("Traceback" in log.read_text() for log in folder.glob("logs/job/*")), folder
        shutil.rmtree(folder)
        fired += storm.fired
        repeats += sum(proxy.repeated_pushes for proxy in storm.proxies.values())
        if fired.total() >= faults:
            break
    print_header("Fault", "Fired")
    for fault, count in fired.most_common():
        print_row(fault, count)
    print(
        f"\n{fired.total()} faults in {job + 1} jobs and {time.monotonic() - started:.0f} s. "
        f"{repeats} pushes came twice, and none was applied twice."
    )


main()
