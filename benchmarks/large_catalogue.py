"""Times generated catalogues of text, and compares each job's peak memory with its estimate.

One item in five has edges, and the first word of its title tells its users' community.
"""

import tempfile
from pathlib import Path

import click
import numpy as np
from measure import print_header, print_machine, print_row, run_job, shardwalk, timed

from shardwalk.parallel import chunks

COMMUNITIES, EDGES_EACH, WORDS = 100, 3, 8


def write_inputs(folder: Path, items: int) -> None:
    rng = np.random.default_rng(0)
    words = ["".join(chr(97 + n // 26**at % 26) for at in range(6)) for n in range(0, 10**8, 997)]
    with (folder / "items.csv").open("w") as table, (folder / "edges.tsv").open("w") as edges:
        table.write("item_id,title,brand,price\n")
        for span in chunks(0, items, 100_000):
            drawn = (rng.zipf(1.2, (len(span), WORDS)) + COMMUNITIES) % len(words)
            drawn[:, 0] = np.asarray(span) // 5 % COMMUNITIES
            for item, row in zip(span, drawn.tolist(), strict=True):
                title = " ".join(words[n] for n in row)
                table.write(f"{item},{title},b{row[1] % 5000},{row[2] % 900 / 4}\n")
            linked = np.repeat(np.asarray(span)[::5], EDGES_EACH)
            users = rng.integers(1 + items // 5000, size=len(linked)) * COMMUNITIES
            users += linked // 5 % COMMUNITIES
            edges.writelines(map("{}\t{}\n".format, users.tolist(), linked.tolist()))


@click.command(help=__doc__)
@click.argument("sizes", nargs=-1, type=int)
def main(sizes: tuple[int, ...]) -> None:
    print_machine()
    print_header("Items", "Seconds", "Peak, MiB", "Estimate, MiB")
    for items in sizes or (500_000, 5_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            write_inputs(folder := Path(scratch), items)
            files = {"etype2files": {"user2item": "edges.tsv"}, "features": {"item": "items.csv"}}
            run = run_job(folder, model="als", output_format="npy", **files)
            said = timed(shardwalk("estimate", "--conf", "job.yaml", "--json"), folder).result
            peak, estimate = run.result["run"]["peak_bytes"], said["one_process_bytes"]
            print_row(f"{items:,}", f"{run.seconds:.0f}", peak >> 20, estimate >> 20)


if __name__ == "__main__":
    main()
