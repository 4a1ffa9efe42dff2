"""Publishing keeps what is the user's, and a failing store loses nothing."""

import contextlib
import errno
import itertools
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import store

from shardwalk import load, paths
from shardwalk.errors import JobError, UserError
from shardwalk.events import log
from shardwalk.formats import publishing
from shardwalk.formats.embeddings import EmbeddingsReader, Vectors, read_manifest, read_vectors
from shardwalk.formats.folders import folder_at, make_folder, names_in
from shardwalk.formats.manifest import manifest_in
from shardwalk.formats.publishing import Output
from shardwalk.ids import Ids
from shardwalk.redaction import without_secrets


def publish(folder, value, form="tsv", keep=1):
    values = np.full((2, 2), value, np.float32)
    pieces = [Vectors(name, Ids.of("ab"), values) for name in ("item", "user")]
    store(folder, pieces, form, keep, job_id=f"job-{value}")


def value_in(folder):
    (value,) = {read_vectors(folder, name).values[0, 0] for name in ("item", "user")}
    return value


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow), "memory"])
def folder(request, tmp_path):
    if request.param == "s3":
        request.getfixturevalue("s3")
    root = {"disk": "out", "s3": "s3://shop", "memory": "memory://out"}[request.param]
    Path("out", tmp_path.name).mkdir(parents=True)
    return folder_at(f"{root}/{tmp_path.name}", "job")


def test_the_users_files_stay_in_the_folder(folder):
    publish(folder, 0)
    (folder / "notes.txt").write_text("mine")
    for value, form in enumerate(["npy", "word2vec", "tsv"], 1):
        publish(folder, value, form)
    Output(folder).roll_back()
    assert value_in(folder) == 2
    assert names_in(folder) == {"notes.txt", "manifest.json", "item.txt", "user.txt"}
    with pytest.raises(UserError, match="no earlier output"):
        Output(folder).roll_back()

    (folder / "item.npy").write_text("mine too")
    with pytest.raises(UserError, match="we did not write this file"):
        publish(folder, 4, "npy")
    assert (value_in(folder), (folder / "item.npy").read_text()) == (2, "mine too")


class Killed(BaseException):
    """Stands for SIGKILL: publishing has no handler for it, so nothing is cleaned up."""


@pytest.mark.parametrize("can_swap", [True, False])
@pytest.mark.parametrize("rolls_back", [True, False])
def test_the_users_files_are_in_the_folder_after_a_kill_at_any_step(
    rolls_back, can_swap, monkeypatch
):
    def fatal(call):
        def counted(*paths):
            result = call(*paths)
            if next(steps) == 0:
                raise Killed
            return result

        return counted

    swap = publishing._exchange if can_swap else lambda *_: False
    monkeypatch.setattr(publishing, "_exchange", fatal(swap))
    monkeypatch.setattr(Path, "rename", fatal(Path.rename))
    published = set()
    for step in range(8):
        folder, steps = Path(f"job{step}"), itertools.repeat(1)
        for value in (1, 2):
            publish(folder, value)
        (folder / "index").mkdir()
        mine = [folder / "notes.txt", folder / "index/part"]
        for path in mine:
            path.write_text("old")
        steps = itertools.count(-step)
        with contextlib.suppress(Killed):
            Output(folder).roll_back() if rolls_back else publish(folder, 3)
        steps, text = itertools.repeat(1), "old"
        # Without a swap, there is a moment when the whole folder is missing.
        if can_swap or folder.exists():
            published.add(value_in(folder))
            for path in mine:
                assert path.read_text() == "old"
                path.write_text(text := "new")
        publish(folder, 4)
        assert [path.read_text() for path in mine] == [text, text]
        assert not (folder / "index").is_symlink()
        assert not [*Path().glob(".*/**/notes.txt"), *Path().glob(".*/**/index")]
    assert next(iter(published - {2})) == (1 if rolls_back else 3)


@pytest.mark.skipif(os.geteuid() or not shutil.which("unshare"), reason="needs root to mount")
def test_rollback_works_on_a_full_disk():
    Path("made").mkdir()
    for value in (1, 2, 3):
        publish(Path("made/job"), value, keep=2)
    Path("embeddings").mkdir()
    roll_back = '"$0" -m shardwalk rollback --conf deepwalk.yaml --set task_name=job'
    script = f"""
        mount -t tmpfs -o size=2m none embeddings && cp -a --sparse=never made/. embeddings &&
        ! cat /dev/zero > embeddings/logs && {roll_back} && {roll_back} && cp -r embeddings/job back
    """
    argv = ["unshare", "--mount", "sh", "-c", script, sys.executable]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, "No space left" in done.stderr) == (0, True), done.stderr
    assert value_in(Path("back")) == 1


def test_a_folder_of_other_files_is_refused(folder):
    make_folder(folder)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="is not an embeddings folder"):
        Output(folder).check_writable()
    assert names_in(folder.parent) == {"job"}


def test_an_open_reader_keeps_its_run(folder):
    publish(folder, 1)
    with EmbeddingsReader(folder) as stored:
        for value in (2, 3, 4):
            publish(folder, value)
        assert stored.read("item").values[0, 0] == stored.read("user").values[0, 0] == 1


def test_a_damaged_output_is_not_rolled_back_to(folder):
    for value in (1, 2):
        publish(folder, value)
    output = Output(folder)
    (output.slot(output.record().rollback_target.slot) / "user.tsv").write_text("")
    with pytest.raises(UserError, match="has changed or gone"):
        output.roll_back()
    assert value_in(folder) == 2


def test_saving_twice_keeps_other_files_and_leaves_nothing_beside_the_folder():
    publish(Path("trained"), 1)
    for _ in range(2):
        load("trained").save("models/saved")
        Path("models/saved/more").mkdir(exist_ok=True)
        Path("models/saved/more/notes.txt").open("a").close()
        assert os.listdir("models") == ["saved"]
    load("trained").save("models/saved", "tsv")
    assert sorted(os.listdir("models/saved")) == ["item.tsv", "manifest.json", "more", "user.tsv"]


def test_a_killed_runs_draft_is_deleted_and_a_live_ones_is_not():
    (dead := Path(".out.draft-dead")).mkdir()
    (dead / "item.tsv").touch()
    with Output(Path("out")).drafting() as live:
        (live / "item.tsv").touch()
        publish(Path("out"), 1)
        assert (dead.exists(), live.exists()) == (False, True)


def test_the_mode_is_kept_and_a_link_is_followed():
    Path("far/real").mkdir(parents=True)
    Path("far/real").chmod(0o2750)
    (link := Path("link")).symlink_to("far/real")
    for value in (1, 2, 3):
        publish(link, value)
    assert (link.is_symlink(), value_in(Path("far/real"))) == (True, 3)
    assert {path.stat().st_mode & 0o7777 for path in Path("far").glob("*/")} == {0o2750}
    link.chmod(0o700)
    Output(link).roll_back()
    assert (value_in(link), link.stat().st_mode & 0o7777) == (2, 0o700)


@pytest.mark.skipif(os.geteuid() or not shutil.which("unshare"), reason="needs root to mount")
def test_a_mount_point_is_refused_before_training():
    Path("embeddings/job").mkdir(parents=True)
    run = "shardwalk run --conf deepwalk.yaml --set task_name=job"
    script = f'mount --bind embeddings/job embeddings/job && "$0" -m {run}'
    argv = ["unshare", "--mount", "sh", "-c", script, sys.executable]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, "this is a mount point" in done.stderr) == (2, True), done.stderr
    assert not Path("checkpoints").exists()


@pytest.mark.slow
@pytest.mark.parametrize("call", ["put_file", "cp_file"])
@pytest.mark.parametrize("refusals", [1, 100])
def test_a_store_that_refuses_a_write_is_retried_and_loses_nothing(s3, monkeypatch, call, refusals):
    folder = folder_at(f"s3://shop/{call}-{refusals}", "job")
    publish(folder, 1)
    real, refused = getattr(folder.fs, call), []

    def busy(source, target):
        is_chosen = target.endswith("job/user.tsv" if call == "cp_file" else "user.tsv")
        if is_chosen and len(refused) < refusals:
            refused.append(target)
            # This is what s3fs raises for 503 SlowDown.
            raise OSError(errno.EBUSY, "Please reduce your request rate.")
        return real(source, target)

    monkeypatch.setattr(paths, "RETRY_PAUSES", (0.01, 0.01))
    monkeypatch.setattr(folder.fs, call, busy)
    if refusals == 1:
        publish(folder, 2)
    else:
        with pytest.raises(JobError, match="reduce your request rate"):
            publish(folder, 2)
    assert len(refused) == min(refusals, 3)
    value = 2 if refusals == 1 else 1
    assert manifest_in(folder) == read_manifest(folder)
    assert (Output(folder).record().current.job_id, value_in(folder)) == (f"job-{value}", value)


@pytest.mark.slow
def test_a_remote_folder_whose_upload_release_0_1_broke_off_keeps_its_last_run(s3):
    folder = folder_at("s3://shop/broken", "job")
    for value in (1, 2):
        publish(folder, value)
    s3.rm(["shop/broken/.job.runs.json", "shop/broken/job/manifest.json"])
    s3.pipe("shop/broken/job/.uploading", b"")
    Output(folder).check_writable()
    assert Output(folder).record().current.job_id == "job-1"
    publish(folder, 3)
    assert names_in(folder) == {"manifest.json", "item.tsv", "user.tsv"}
    Output(folder).roll_back()
    assert value_in(folder) == 1


@given(
    st.text("ab1@:%!$+=-_.", min_size=1).map("s3cr3t".__add__),
    st.sampled_from(["https://me:{}@host:80/a.tsv", "https://host/a.gz?x=1&sig={}&y=2"]),
    st.sampled_from(["{}", "at {}: gone.", "url='{}'"]),
)
def test_no_secret_of_a_url_is_shown(secret, url, sentence):
    text = sentence.format(url.format(secret))
    assert "s3cr3t" not in without_secrets(text) + str(UserError(text, text, text))
    assert "host" in without_secrets(text)


def test_a_host_programs_log_handlers_get_no_secret(caplog):
    with caplog.at_level(logging.INFO, log.name):
        try:
            raise OSError("".join(["https://me:", "s3cr3t", "@host/a"]))
        except OSError as error:
            log.exception("reading %s", error)
    assert caplog.text.count("https://***@host/a") == 2
