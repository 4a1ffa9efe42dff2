"""Random nights, infers, rollbacks and crashes, with a reader at work, on a disk and on S3."""

import contextlib
import random
import threading
from collections import Counter
from pathlib import Path

import pytest
from harness import config_of, write_edges
from jobs import infer_here, run_alone

from shardwalk import paths
from shardwalk.cli.infer import roll_back
from shardwalk.command import Flags
from shardwalk.errors import GateFailed, JobError, UserError
from shardwalk.formats import folders, publishing
from shardwalk.formats.checkpoint import list_checkpoints
from shardwalk.formats.embeddings import EmbeddingsReader, read_manifest
from shardwalk.formats.manifest import manifest_in
from shardwalk.training.locate import output_folder

KEEP = 2
USERS = 40


class Killed(BaseException):
    """Stands for SIGKILL: publishing has no handler for it, so nothing is cleaned up."""


class Faults:
    """Fails the nth write that publishing makes."""

    def __init__(self, monkeypatch):
        self.left, self.error, self.fired = None, None, Counter()
        for owner, name in (
            *((publishing, name) for name in ("copy_file", "remove_file", "_exchange")),
            (folders, "write_file"),
            (type(Path()), "rename"),
        ):
            monkeypatch.setattr(owner, name, self.counting(getattr(owner, name)))

    def counting(self, write):
        def counted(*arguments):
            if self.left is not None:
                self.left -= 1
                if self.left < 0:
                    self.left = None
                    self.fired[type(self.error).__name__] += 1
                    raise self.error
            return write(*arguments)

        return counted


def read_run(folder):
    with EmbeddingsReader(folder) as stored:
        users, items = stored.read("user"), stored.read("item")
        job = stored.manifest.job_id
    trained = dict(zip(users.ids, users.values, strict=True))
    return job, set(trained), trained["u0"].tobytes() + items.values.tobytes()


@contextlib.contextmanager
def reading(folder):
    seen, stop = [], threading.Event()

    def read():
        while not stop.wait(0.1 if folders.is_remote(folder) else 0.005):
            try:
                seen.append(read_run(folder))
            except Exception as error:
                seen.append(error)

    (reader := threading.Thread(target=read)).start()
    try:
        yield seen
    finally:
        stop.set()
        reader.join()


class Task:
    """Drives one task, and keeps its own account of what the output must be."""

    def __init__(self, output_dir, rng):
        self.output_dir, self.rng, self.nights = output_dir, rng, 0
        self.folder = output_folder(self.config())
        self.vectors = {}
        self.rejected = set()
        # How many earlier jobs were kept when the last was published, and the rollbacks since.
        self.slots = self.rollbacks = 0
        self.night()
        job, users, self.vectors[job] = read_run(self.folder)
        # What rollback goes back through. The last is published.
        self.stack = [(job, users)]

    def config(self, **settings):
        return config_of(
            etype2files={"user2item": "edges.tsv"},
            output_dir=self.output_dir,
            warm_start_from="latest",
            seed=self.nights,
            **{"embed_size": 4, "walk_times": 2, "threads": 1, "keep_outputs": KEEP} | settings,
        )

    def night(self, users=USERS):
        self.nights += 1
        write_edges("edges.tsv", [(f"u{u}", (u + n) % 9) for u in range(users) for n in (0, 2)])
        result = run_alone(self.config())
        assert not any(job in str(result.warm_start) for job in self.rejected)

    def bad_night(self):
        with pytest.raises(GateFailed):
            self.night(users=3)
        self.rejected.add(list_checkpoints(Path("checkpoints/job"))[0].manifest.job_id)

    def infer(self):
        infer_here(self.config(output_format=self.rng.choice(["tsv", "npy"])))

    def add_a_user(self):
        self.added = f"new{self.rng.random()}"
        infer_here(self.config(), new_edges=[write_edges("today.tsv", [(self.added, 1)])])

    def rollback(self):
        roll_back(Flags(), self.config())

    def step(self, action, is_sabotaged):
        before_job, before_users = self.stack[-1]
        newest = list_checkpoints(Path("checkpoints/job"))[0].manifest.job_id
        is_waiting = newest not in self.rejected and newest not in self.vectors
        done = False
        try:
            getattr(self, action)()
            done = True
        except (Killed, JobError):
            assert is_sabotaged
        except GateFailed:
            # A bad night that crashed before the gate had recorded it is judged now.
            assert is_waiting
            self.rejected.add(newest)
        except UserError as error:
            assert "no earlier output" in error.cause
            assert len({job for job, _ in self.stack}) == 1 or self.rollbacks >= self.slots

        job, users, vectors = read_run(self.folder)
        assert job not in self.rejected
        assert self.vectors.setdefault(job, vectors) == vectors
        assert len(users) >= USERS
        (checkpoint,) = (
            one
            for one in list_checkpoints(Path("checkpoints/job"))
            if one.manifest.job_id == job and one.manifest.finished
        )
        assert checkpoint.is_all_here
        if done:
            # Readers of the documented paths find it too.
            assert manifest_in(self.folder) == read_manifest(self.folder)

        if action == "rollback":
            earlier = [one for one, _ in self.stack if one != before_job]
            assert job in (before_job, *earlier[-1:])
            if job != before_job:
                self.rejected.add(before_job)
                self.stack = [one for one in self.stack if one[0] != before_job]
                self.rollbacks += 1
                assert users == self.stack[-1][1]
            self.stack[-1] = (job, users)
        elif job != before_job:
            assert action == "night" or (action != "bad_night" and is_waiting)
            self.slots, self.rollbacks = min(KEEP, self.slots - self.rollbacks + 1), 0
            self.stack.append((job, users))
        else:
            assert not (done and action == "night")
            assert users >= before_users
            self.stack[-1] = (job, users)
        if done and action == "add_a_user":
            assert self.added in users


def random_nights(output_dir, seed, steps, most_writes, monkeypatch):
    rng, faults = random.Random(seed), Faults(monkeypatch)
    task = Task(output_dir, rng)
    notes = task.folder / "notes.txt"
    notes.write_text("mine")
    with reading(task.folder) as seen:
        for _ in range(steps):
            action = rng.choice(["night", "night", "bad_night", "infer", "add_a_user", "rollback"])
            if is_sabotaged := rng.random() < 0.4:
                faults.left = rng.randrange(most_writes)
                faults.error = rng.choice([Killed(), JobError("store", "refused", "")])
            task.step(action, is_sabotaged)
            faults.left = None
        task.step("night", False)
    assert notes.read_text() == "mine"
    assert faults.fired["Killed"] and faults.fired["JobError"]
    assert not [one for one in seen if isinstance(one, Exception)]
    assert len({job for job, _, _ in seen}) > 1
    assert all(task.vectors[job] == vectors for job, _, vectors in seen)
    # Nothing grows without bound: the kept jobs, the held-back one, and the last finished.
    assert len(list_checkpoints(Path("checkpoints/job"))) <= KEEP + 4
    earlier = folders.beside(task.folder, "earlier")
    assert sum(bool(folders.names_in(earlier / n)) for n in folders.names_in(earlier)) <= KEEP


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_on_a_disk_the_output_is_always_one_accepted_run(seed, monkeypatch):
    if seed == 2:
        # As on NFS, which cannot swap two folders in one step.
        monkeypatch.setattr(publishing, "_exchange", lambda *_: False)
    random_nights("embeddings", seed, 50, 8, monkeypatch)


@pytest.mark.slow
def test_on_s3_the_output_is_always_one_accepted_run(s3, monkeypatch):
    monkeypatch.setattr(paths, "RETRY_PAUSES", (0.01,))
    random_nights("s3://shop/nights", 0, 25, 24, monkeypatch)
