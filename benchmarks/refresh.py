"""Reruns the commands on the benchmarks page, and rewrites their figures and the plot.

With WORDS, only the commands that contain one of them are run.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import click

HERE = Path(__file__).parent
PAGE, PLOT = HERE.parent / "docs/benchmarks.md", HERE.parent / "docs/speed.svg"
_COMMAND = re.compile(r"^```sh\npython (.+)\n```\n\n<!-- figures -->$", re.MULTILINE)
_RATIO = re.compile(r"^\*\*(.+): ([\d.,]+) times\*\*", re.MULTILINE)


def with_figures(page: str, command: str, figures: str) -> str:
    start = f"python {command}\n```\n\n<!-- figures -->\n"
    before, _, rest = page.partition(start)
    return f"{before}{start}{figures.strip()}\n{rest[rest.index('<!-- end -->') :]}"


def plot(page: str) -> None:
    from matplotlib import pyplot, rcParams, ticker

    labels, shown = zip(*_RATIO.findall(page), strict=True)
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardwalk"})
    figure, axes = pyplot.subplots(figsize=(8, 1 + 0.35 * len(labels)), layout="constrained")
    # Bars start at 1, so that a loss points to the left.
    bars = axes.barh(labels, [float(one.replace(",", "")) - 1 for one in shown], left=1)
    axes.bar_label(bars, shown, padding=3)
    axes.margins(x=0.16)
    axes.set(xscale="log", xlabel="Times as fast")
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PLOT, metadata={"Date": None, "Creator": None})


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, resolve_path=True))
@click.argument("words", nargs=-1)
@click.option("--peers", required=True, help="A Python that has gensim and ensmallen.")
@click.option("--pyg", required=True, help="A Python that has torch_geometric and pyg-lib.")
@click.option("--biggraph", required=True, help="A Python that has torchbiggraph.")
@click.option("--old", required=True, help="A Python with a Shardwalk whose LightGCN is in torch.")
def main(words: tuple[str, ...], **options: str) -> None:
    places, failed = {name.upper(): value for name, value in options.items()}, []
    for command in _COMMAND.findall(PAGE.read_text()):
        if words and not any(word in command for word in words):
            continue
        print(f"python {command}", flush=True)
        argv = [sys.executable, *(places.get(word, word) for word in shlex.split(command))]
        done = subprocess.run(argv, cwd=HERE, stdout=subprocess.PIPE, text=True)
        print(done.stdout, flush=True)
        if done.returncode:
            failed.append(command)
        else:
            PAGE.write_text(with_figures(PAGE.read_text(), command, done.stdout))
    plot(PAGE.read_text())
    if failed:
        sys.exit("These failed, and keep their old figures:\n" + "\n".join(failed))


if __name__ == "__main__":
    main()
