"""What a bad night, a daytime infer and a rollback do to a task's output and checkpoints."""

import csv
import errno
import json
import random
import shlex
import shutil
from pathlib import Path

import pytest
from harness import TOY, config_of, manifests, read_tsv, shardwalk, write_config, write_edges
from jobs import infer_here, run_alone

from shardwalk.cli.infer import roll_back
from shardwalk.cli.recommend import recommend
from shardwalk.command import Flags
from shardwalk.config.settings import Gate
from shardwalk.errors import GateFailed, JobError, UserError
from shardwalk.evaluation.gate import count_shortfalls
from shardwalk.formats.embeddings import read_manifest
from shardwalk.formats.run_record import Run
from shardwalk.pipeline import score_output
from shardwalk.training.export import Exporter

FOLDER = Path("embeddings/job")
CLICKS = [line.split("\t")[:2] for line in (TOY / "clicks.tsv").read_text().splitlines()]
SETTINGS = {"etype2files": {"user2item": "edges.tsv"}, "embed_size": 16, "walk_times": 10}
HOLD_OUT = {"hold_out": 0.1}


def config(**settings):
    return config_of(**SETTINGS | settings)


def night(edges=CLICKS, **settings):
    write_edges("edges.tsv", edges)
    return run_alone(config(**settings))


def shuffled():
    items = random.Random(0).sample([item for _, item in CLICKS], len(CLICKS))
    return [(user, item) for (user, _), item in zip(CLICKS, items, strict=True)]


def shuffled_rows():
    return random.Random(0).sample(CLICKS, len(CLICKS))


def published():
    return read_manifest(FOLDER).job_id


def add(name, items=(1000, 1008, 1016), **settings):
    today = write_edges("today.tsv", [(name, item) for item in items])
    infer_here(config(**settings), new_edges=[today])


def test_truncated_nights_cost_nothing_and_the_printed_command_publishes_one():
    good = night().job_id
    for seed in range(3):
        with pytest.raises(GateFailed, match="the count of user nodes is 1 against 480"):
            night(CLICKS[:10], seed=seed)
    assert published() == good
    assert good in {one.job_id for one in manifests()}

    words = ["--conf", write_config(**SETTINGS), "--set", "seed=9"]
    command = shardwalk("run", *words, code=3).stderr.strip().rpartition("run: ")[2]
    report = Path("embeddings/.job.held-back/report.html").read_text()
    assert "Held back by the gate" in report
    assert "The count of user2item edges is 10 against 5,760" in report
    assert command in report
    shardwalk(*shlex.split(command)[1:])
    assert len(read_tsv("user")) == 1
    assert "Published on request" in (FOLDER / "report.html").read_text()
    roll_back(Flags(), config())
    assert published() == good


def test_a_first_run_growth_and_another_seed_all_pass():
    night(CLICKS[:3000], eval=HOLD_OUT)
    night(eval=HOLD_OUT)
    assert night(CLICKS[:5000], eval=HOLD_OUT, seed=1).job_id == published()


@pytest.mark.parametrize("gate", [{}, {"min_node_ratio": 0.8}, {"min_recall_ratio": 0.8}])
def test_a_collapsed_score_is_held_back_after_an_infer_and_with_another_k(gate):
    settings = {"gate": gate, "eval": HOLD_OUT}
    scores = {"recall@20": night(**settings).eval["recall"]}
    add("new", **settings)
    assert scores.items() <= read_manifest(FOLDER).scores.items()
    with pytest.raises(GateFailed, match="recall@20 is"):
        night(shuffled(), **settings)
    with pytest.raises(GateFailed, match="recall@20 is"):
        night(shuffled(), gate=gate, eval=HOLD_OUT | {"k": 100}, seed=1)
    night(gate=gate, eval=HOLD_OUT | {"k": 5})


@pytest.mark.parametrize("model", ["als", "lightgcn", "metapath2vec"])
def test_held_out_edges_are_scored_unseen_and_then_published(model):
    late = [("late", item) for item in (1000, 1008, 1016)]
    rows = [
        ("user", "item", "time"),
        *((*edge, at) for at, edge in enumerate([*shuffled_rows(), *late])),
    ]
    keys = {"model": model, "eval": HOLD_OUT | {"time_column": "time"}}
    scores = night(rows, **keys).eval
    assert scores["queries_without_vector"] == 1
    assert set(scores["baselines"]) == {"popularity", "recent_popularity", "item_to_item"}
    users, items = read_tsv("user"), read_tsv("item")
    assert int(max(items, key=lambda item: items[item] @ users["late"])) % 8 == 0

    assert score_output(config(**keys), None).as_json() == scores
    (FOLDER / "scores.json").unlink()
    assert score_output(config(**keys), None).edges.recall == pytest.approx(scores["recall"])
    with pytest.raises(UserError, match="may have seen the answers"):
        score_output(config(model=model, eval={"hold_out": 0.3}), None)

    add("new", **keys)
    assert "new" in (FOLDER / "user.inferred").read_text().split()
    assert read_tsv("user")["late"] == pytest.approx(users["late"], abs=0.05)


@pytest.mark.parametrize("is_truncated", [True, False])
def test_after_a_bad_night_new_users_are_added_without_its_edges(is_truncated):
    keys = {"model": "lightgcn", "eval": HOLD_OUT}
    night(**keys)
    before = read_tsv("item")
    with pytest.raises(GateFailed):
        night(CLICKS[:200] if is_truncated else shuffled(), **keys)
    rejected = manifests()[0].job_id
    infer_here(config(**keys))
    for name in ("a", "b"):
        add(name, **keys)
    users, items = read_tsv("user"), read_tsv("item")
    assert all((items[name] == vector).all() for name, vector in before.items())
    assert int(max(items, key=lambda item: items[item] @ users["a"])) % 8 == 0

    write_edges("edges.tsv", CLICKS)
    infer_here(config(**keys))
    assert {"a", "b"} <= read_tsv("user").keys()
    assert read_manifest(Path("embeddings/.job.held-back")).job_id == rejected


@pytest.mark.parametrize("model", ["als", "metapath2vec"])
def test_after_a_rollback_new_items_get_vectors_without_the_rejected_edges(model):
    night(model=model)
    night(shuffled(), model=model, gate=None)
    roll_back(Flags(), config(model=model))
    fans = [f"u{number}" for number in range(3, 80, 8)]
    edges = [*((user, "hit") for user in fans), ("new", 1005), ("new", 1013), ("new", "niche")]
    infer_here(config(model=model), new_edges=[write_edges("today.tsv", [*edges, ("x", "y")])])
    users, items = read_tsv("user"), read_tsv("item")
    assert sorted((FOLDER / "item.inferred").read_text().split()) == ["hit", "niche"]
    for item, community in (("hit", 3), ("niche", 5)):
        others = sorted(users.keys() - {*fans, "new"}, key=lambda user: -users[user] @ items[item])
        assert {int(user[1:]) % 8 for user in others[:10]} == {community}


def test_a_floor_with_nothing_to_compare_with_does_not_pass():
    night()
    with pytest.raises(GateFailed, match="no published run has a recall"):
        night(eval=HOLD_OUT, gate={"min_recall_ratio": 0.5})


def test_a_result_that_cannot_be_scored_does_not_replace_one_that_was():
    night(eval={"test": str(TOY / "held_out.tsv")})
    with pytest.raises(GateFailed, match="could not be scored"):
        night(
            [(f"x{user}", item) for user, item in CLICKS], eval={"test": str(TOY / "held_out.tsv")}
        )


def test_infer_does_not_publish_vectors_that_changed_files_have_spoilt():
    settings = {"model": "graphsage", "epochs": 3, "eval": HOLD_OUT}
    night(**settings)
    before = read_manifest(FOLDER)
    write_edges("edges.tsv", shuffled())
    with pytest.raises(GateFailed, match="recall@20 is"):
        infer_here(config(**settings))
    assert read_manifest(FOLDER) == before


@pytest.mark.parametrize(
    ("before", "now", "passes"),
    [(3, 2, True), (10, 6, True), (3, 0, False), (480, 320, False), (480, 400, True)],
)
def test_the_default_floor_allows_for_the_noise_of_small_counts(before, now, passes):
    new, last = (Run(job_id="", state="published", nodes={"a": n}) for n in (now, before))
    assert passes != bool(list(count_shortfalls(Gate(), new, last)))
    assert list(count_shortfalls(Gate(min_node_ratio=0.9), new, last))


def test_a_jump_in_the_share_of_rows_left_out_is_held_back():
    guests = [("", item) for _, item in CLICKS]
    night(CLICKS + guests[:1000])
    night(CLICKS + guests[:1300])
    with pytest.raises(GateFailed, match="41% of the rows of user2item have an empty id"):
        night(CLICKS + guests[:4000])


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("rejection", ["rollback", "gate"])
def test_infer_and_warm_starts_pass_over_a_rejected_job(rejection, has_record):
    good = night()
    if rejection == "rollback":
        night(seed=1)
        roll_back(Flags(), config())
    else:
        with pytest.raises(GateFailed):
            night(CLICKS[:10])
    if not has_record:
        # The folders are then as release 0.1 left them.
        Path("embeddings/.job.runs.json").unlink()
        Path("checkpoints/job/outputs.json").unlink()
    infer_here(config())
    assert published() == good.job_id
    infer_here(config(output_dir="elsewhere"))
    assert read_manifest(Path("elsewhere/job")).job_id == good.job_id
    assert night(warm_start_from="latest").warm_start.source == good.checkpoint
    assert Path(good.checkpoint).exists()


def test_with_no_gate_infer_takes_a_held_back_job_but_never_a_rolled_back_one():
    good = night().job_id
    night(seed=1)
    roll_back(Flags(), config())
    infer_here(config(gate=None))
    assert published() == good
    with pytest.raises(GateFailed):
        night(CLICKS[:10])
    infer_here(config(gate=None, output_format="npy"))
    assert read_manifest(FOLDER).nodes["user"] == 1


def test_infers_add_up_and_use_no_rollback_slot():
    first, second = (night(seed=seed, keep_outputs=1).job_id for seed in (0, 1))
    for name in ("a", "b", "c"):
        add(name, keep_outputs=1)
    Path("today.tsv").unlink()
    infer_here(config(keep_outputs=1))
    assert {"a", "b", "c"} <= read_tsv("user").keys()
    assert len(list(Path("checkpoints/job").glob("new-data-*"))) == 1

    roll_back(Flags(), config())
    assert (published(), len(read_tsv("user"))) == (second, 480)
    roll_back(Flags(), config())
    assert published() == first


def test_added_edges_are_dropped_only_on_request_and_count_once():
    night()
    add("a")
    once = read_tsv("user")["a"]
    add("a", items=[1000])
    assert read_tsv("user")["a"] == pytest.approx(once)
    next(Path("checkpoints/job").glob("new-data-*")).unlink()
    with pytest.raises(UserError, match="--drop_new"):
        add("b")
    infer_here(config(), drops_new=True)
    assert "a" not in read_tsv("user")


def test_an_infer_does_not_undo_what_was_published_while_it_ran(monkeypatch):
    first = night().job_id
    night(seed=1)
    export = Exporter.for_publishing
    monkeypatch.setattr(
        Exporter, "for_publishing", lambda *given: (export(*given), roll_back(Flags(), config()))[0]
    )
    with pytest.raises(JobError, match="another command"):
        infer_here(config())
    assert published() == first


@pytest.mark.parametrize(("name", "mark"), [("top.tsv", "\t"), ("top.csv", ",")])
def test_new_users_lists_leave_out_their_own_items_and_keep_odd_ids_as_text(name, mark):
    night()
    odd, own = ["=1+1", 'say "a", b', '"quoted', "-5"], range(1000, 1080, 8)
    with Path("today.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("user", "item"), *((u, item) for u in odd for item in own)])
    infer_here(config(), new_edges=["today.csv"])
    recommend(config(), Path(name), 5)
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file, delimiter=mark))[mark == "," :]
    assert len(rows) == 5 * (480 + len(odd))
    new = [row for row in rows if not row[0].startswith("u")]
    assert {row[0] for row in new} == {"'" * (mark == ",") + odd[0], *odd[1:]}
    assert not {int(row[1]) for row in new} & set(own)


def test_after_a_full_disk_the_finished_job_is_published_and_not_trained_again(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    night(seed=1)
    with monkeypatch.context() as patch, pytest.raises(JobError, match="No space left"):
        patch.setattr(Exporter, "for_publishing", full)
        night()
    trained = manifests()[0].job_id
    assert night().job_id == published() == trained
    assert night().job_id != trained


def test_a_task_that_release_0_1_wrote_is_gated_and_can_be_rolled_back():
    shutil.copytree(Path(__file__).parents[1] / "fixtures/task-0.1", ".", dirs_exist_ok=True)
    jobs = json.loads(Path("jobs.json").read_text())
    old = config()
    # Its last infer published no scores, so the gate takes them from the output before.
    with pytest.raises(GateFailed, match="recall@3 is"):
        run_alone(config(eval=HOLD_OUT, lr=1e-9))
    infer_here(old)
    assert published() == jobs["second"]
    for job in ("second", "first"):
        roll_back(Flags(), old)
        assert published() == jobs[job]
