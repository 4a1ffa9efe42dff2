"""What a run shows of itself: its report, its charts, its metrics and its logs."""

import html
import json
import re
import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest
from harness import TOY, shardwalk, wait_until, write_config, write_edges

from shardwalk.launch.local import free_ports

ODD = "</title></svg><script>document.title='x'</script><img src=x>&amp;"


@pytest.mark.slow
def test_the_report_is_whole_in_a_browser_and_its_names_stay_text():
    edges = [(f"<b>{n % 40}", f"<i>{n * n % 31}") for n in range(400)]
    conf = write_config(
        model="lightgcn",
        # This path validates after each epoch, so its report has every chart.
        propagation="sampled",
        epochs=3,
        task_name="<u>shop",
        etype2files={
            "user2item": str(TOY / "clicks.tsv"),
            "who2what": write_edges("odd.tsv", edges),
        },
        names={
            "item": write_edges("names.tsv", [(item, f"{item}{ODD}") for item in range(1000, 1320)])
        },
        eval={"hold_out": 0.1, "etype": "user2item"},
    )
    for _ in range(2):
        shardwalk("run", "--conf", conf)
    report = Path("embeddings/<u>shop/report.html").absolute()
    page = report.read_text()
    assert not re.search(r"<(script|img|link|u|i)\b|https?:|url\(", page)
    if not (browser := shutil.which("chromium")):
        pytest.skip("the rest needs a browser: apt-get install chromium")
    # No name resolves, so the browser's own services reach nothing.
    options = [
        "--headless",
        "--no-sandbox",
        "--user-data-dir=browser",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    options += ["--no-proxy-server", "--disable-background-networking", "--dump-dom"]
    shown = subprocess.run(
        [browser, *options, report.as_uri()], capture_output=True, text=True, check=True
    ).stdout
    assert re.findall("<h2>(\\w+)", shown) == [
        "Scores",
        "Share",
        "Validation",
        "Recent",
        "Where",
        "Peak",
        "Map",
        "Nearest",
        "Data",
    ]
    assert "<title>&lt;u&gt;shop: Shardwalk report</title>" in shown
    assert shown.count(html.escape(ODD, quote=False)) == 320 + 3 * 6
    assert shown.count("<circle") == 480 + 320 + len({a for a, _ in edges}) + len(
        {b for _, b in edges}
    )


def test_tensorboard_reads_the_curves_and_every_log_line_is_json():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    conf = write_config(
        model="lightgcn",
        tensorboard=True,
        eval={"test": str(TOY / "held_out.tsv"), "etype": "user2buy2item"},
    )
    done = shardwalk("run", "--conf", conf, "--json_logs", "--json", "--workers", 1)
    assert "Validation Recall@20 is" in Path("embeddings/job/report.html").read_text()
    (folder,) = Path("logs/job/tensorboard").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    assert {"loss", "validation_recall", "recall_at_20"} <= set(events.Tags()["scalars"])
    assert events.Scalars("recall_at_20")[0].value == pytest.approx(
        json.loads(done.stdout)["eval"]["recall"]
    )
    in_files = "".join(path.read_text() for path in Path("logs/job").glob("*.log"))
    for text, severities in ((done.stderr, {"info"}), (in_files, {"info", "debug"})):
        assert {json.loads(line)["severity"] for line in text.splitlines()} == severities


def test_each_role_serves_its_metrics(processes):
    from prometheus_client.parser import text_string_to_metric_families

    write_config(epochs=100_000, metrics=str(free_ports(1)[0]))
    started = [*processes.cluster(1, 1), processes.worker().wait_for("Joined job")]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def figures():
        urls = (re.search(r"Metrics are at (\S+)", process.said)[1] for process in started)
        pages = (direct.open(url).read().decode() for url in urls)
        samples = (
            one
            for page in pages
            for family in text_string_to_metric_families(page)
            for one in family.samples
        )
        return {
            (one.labels.get("role"), one.name.removeprefix("shardwalk_"))
            for one in samples
            if one.value > 0
        }

    wanted = {
        ("graph_server", "walk_steps_total"),
        ("param_server", "table_bytes"),
        ("worker", "pairs_total"),
        ("worker", "loss"),
    }
    wait_until(lambda: figures() >= wanted, f"the figures {wanted}", 20)
