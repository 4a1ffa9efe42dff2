"""Publishes, holds back and rolls back an output folder, on a disk or in an object store.

Beside the folder `job` are the record of its runs, `.job.runs.json`, its earlier outputs in
`.job.earlier/<number>/`, the last rejected one in `.job.held-back/`, and on a disk `.job.reserve`,
which holds the space that a rollback needs.

A change is first written to the record as a `Switch`. It has happened once the folder holds the new
manifest, so whoever reads the record after a crash can tell. `_settle` then completes the change or
undoes it. Only files that a manifest lists are ever deleted.
"""

import contextlib
import ctypes
import errno
import fcntl
import glob
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from shardwalk.durable import checksum, file_checksum, locked, sync_file, writing_to
from shardwalk.errors import JobError, ShardwalkError, UserError
from shardwalk.events import log
from shardwalk.formats import folders
from shardwalk.formats.folders import beside, copy_file, is_remote, names_in, remove_file
from shardwalk.formats.manifest import MANIFEST, REPORT, EmbeddingsManifest, manifest_in
from shardwalk.formats.run_record import HELD_BACK, Run, RunRecord, Switch, decode_record
from shardwalk.paths import reaching

# Release 0.1 left this file in a remote folder when an upload broke off.
_UPLOAD_MARK = ".uploading"
# Where the file system has no locks, a draft this old was left by a process that was killed.
_ABANDONED_SECONDS = 2 * 24 * 3600
_RESERVE_BYTES = 1 << 20
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Output:
    """An output folder with its history. A folder that is a symbolic link is followed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder if is_remote(folder) else folder.resolve()
        self._record_path = beside(folder, "runs.json")
        self._history = beside(folder, "earlier")
        self._reserve = beside(folder, "reserve")

    def slot(self, name: str) -> Path:
        return beside(self.folder, HELD_BACK) if name == HELD_BACK else self._history / name

    def record(self) -> RunRecord:
        """Reads the record as it stands once an interrupted change has been settled."""
        record = self._stored_record() or self._record_from_manifests()
        if record.switch and self._has_happened(record.switch):
            record = record.stamped(record.switch.runs)
        runs = record.runs
        live = manifest_in(self.readable())
        # Someone has put other embeddings here, by hand or with an older release.
        if live and not (record.current and record.current.job_id == live.job_id):
            runs = [*runs, Run.of(live)]
        return replace(record, runs=runs, switch=None, output=checksum(str(self.folder).encode()))

    def readable(self) -> Path:
        """The folder to read the published run from, which during a change may be its backup."""
        if manifest_in(self.folder) is None:
            record = self._stored_record()
            if record and record.switch and manifest_in(self.slot(record.switch.backup)):
                return self.slot(record.switch.backup)
        return self.folder

    def check_writable(self) -> None:
        """Refuses a place where publishing would fail, or would replace someone else's files."""
        names = names_in(self.folder)
        with reaching(str(self.folder)):
            is_file = self.folder.is_file()
        record = self._stored_record()
        is_ours = (
            manifest_in(self.folder)
            or _UPLOAD_MARK in names
            or (record and (record.runs or record.switch))
        )
        if is_file or (names and not is_ours):
            remedy = "Move it away, or choose another output_dir or task_name."
            raise UserError(self.folder, "this exists, and is not an embeddings folder", remedy)
        trial = beside(self.folder, f"trial-{secrets.token_hex(4)}")
        if is_remote(self.folder):
            folders.write_file(trial, b"")
            remove_file(trial)
            return
        with writing_to(self.folder.parent, "output_dir"):
            trial.mkdir(parents=True)
            try:
                if self.folder.exists():
                    trial = trial.rename(self.folder / trial.name)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                cause = "this is a mount point, which cannot be replaced in one step"
                remedy = "Mount the folder above it, or set output_dir to this one."
                raise UserError(self.folder, cause, remedy) from None
            finally:
                trial.rmdir()

    @contextlib.contextmanager
    def drafting(self) -> Iterator[Path]:
        """Gives an empty local folder to write an output in, and removes what is left of it."""
        remote = is_remote(self.folder)
        stem = beside(Path(tempfile.gettempdir(), "shardwalk") if remote else self.folder, "draft-")
        draft = stem.with_name(stem.name + secrets.token_hex(4))
        with contextlib.ExitStack() as stack:
            stack.enter_context(writing_to(draft.parent, "TMPDIR" if remote else "output_dir"))
            for left in stem.parent.glob(glob.escape(stem.name) + "*"):
                _remove_if_abandoned(left)
            draft.mkdir(0o700 if remote else 0o777)
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
            # The system drops this lock if the process dies, which marks the draft as abandoned.
            stack.callback(os.close, held := os.open(draft, os.O_RDONLY))
            with contextlib.suppress(OSError):
                fcntl.flock(held, fcntl.LOCK_SH)
            self._copy_permissions(draft)
            yield draft

    def publish(self, draft: Path, keep: int, replaces: EmbeddingsManifest | None = None) -> None:
        """Puts the draft in the folder's place, and keeps the outputs of `keep` earlier jobs.

        With `replaces`, it fails unless that is still the published output.
        """
        with self._changing() as record:
            if replaces and replaces != manifest_in(self.folder):
                cause = "another command published or rolled back while this one ran"
                raise JobError(self.folder, cause, "Nothing was changed. Run this one again.")
            self._publish(record, draft, keep)
        if not is_remote(self.folder) and self._history.exists():
            with contextlib.suppress(OSError), self._reserve.open("ab") as file:
                os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)

    def save(self, draft: Path) -> None:
        """Publishes as `Embeddings.save` does: it adds no earlier output, and starts no record."""
        had_record = self._stored_record() is not None
        with self._changing() as record:
            self._publish(record, draft, keep=None)
        if not had_record:
            remove_file(self._record_path)

    def hold_back(self, run: Run, reasons: Sequence[str], draft: Path | None) -> None:
        """Records a rejected run, and keeps its draft until the next is rejected."""
        with self._changing() as record:
            run = replace(run, state="held_back", reasons=list(reasons))
            self._write_record(record.stamped(record.after_holding_back(run)))
            self._clear_held_back()
            if draft:
                self._store(draft, HELD_BACK)
                self._write_record(
                    record.stamped(record.after_holding_back(replace(run, slot=HELD_BACK)))
                )

    def roll_back(self) -> Run:
        """Brings back the newest earlier output, and returns its run."""
        remedy = "keep_outputs says how many to keep."
        none_kept = UserError(self.folder, "no earlier output is kept", remedy)
        if not names_in(self._history):
            raise none_kept
        # The disk may be full. Only the record has to be written, and this makes room for it.
        if not is_remote(self.folder):
            with contextlib.suppress(OSError):
                self._reserve.unlink()
        with self._changing() as record:
            target = record.rollback_target
            manifest = target and manifest_in(self.slot(target.slot))
            if not (target and manifest):
                raise none_kept
            for name in manifest.file_names:
                path = self.slot(target.slot) / name
                if name != REPORT and not _is_intact(path, manifest):
                    remedy = "Restore the file, or delete that folder to roll back further."
                    raise UserError(path, "this file has changed or gone", remedy)
            self._clear_held_back()
            self._switch(record, target.slot, HELD_BACK, record.after_rolling_back(target))
            return target

    def _publish(self, record: RunRecord, draft: Path, keep: int | None) -> None:
        new, old = manifest_in(draft), manifest_in(self.folder)
        assert new is not None
        source = self._free_slot()
        self._store(draft, source)
        backup = self._free_slot()
        same = old is not None and old.files | {REPORT: ""} == new.files | {REPORT: ""}
        runs = record.after_publishing(Run.of(new), backup if old else "", keep, same)
        self._switch(record, source, backup, runs)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[RunRecord]:
        """Holds the lock, and settles the folder before and after, whether the change works."""
        lock = beside(self.folder, "lock")
        if is_remote(lock):
            name = f"shardwalk-{os.getuid()}-{checksum(str(lock).encode())}.lock"
            lock = Path(tempfile.gettempdir(), name)
        with (
            writing_to(lock.parent, "output_dir"),
            locked(lock, lambda: log.info("Waiting for another command to publish")),
        ):
            record = self._settle()
            try:
                yield record
            except Exception:
                # If this fails too, the next command settles it.
                with contextlib.suppress(ShardwalkError, OSError):
                    self._settle()
                raise
            self._settle()

    def _switch(self, record: RunRecord, source: str, backup: str, runs: list[Run]) -> None:
        new, old = self.slot(source), self.slot(backup)
        names = _files_of(new)
        if manifest_in(self.folder):
            for name in _users_files(self.folder).intersection(names):
                cause = "we did not write this file, and the new output has one of that name"
                raise UserError(self.folder / name, cause, "Move it away, and run this again.")
        digest = checksum(folders.read_file(new / MANIFEST) or b"")
        self._write_record(record.stamped(record.runs, Switch(source, backup, digest, runs)))
        if is_remote(self.folder):
            self._switch_by_copying(new, old)
            return
        self._copy_permissions(new)
        self._link_users_files(new, aside=new)
        if not (self.folder.exists() and _exchange(new, self.folder)):
            if self.folder.exists():
                self._return_users_files(new, old)
                self._link_users_files(new, aside=old)
                self.folder.rename(old)
            new.rename(self.folder)
        sync_file(self.folder.parent)

    def _switch_by_copying(self, new: Path, backup: Path) -> None:
        """An object store cannot rename. While the files change, the folder has no manifest."""
        old_names, new_names = _files_of(self.folder), _files_of(new)
        _copy_files(self.folder, backup, old_names)
        folders.make_folder(self.folder)
        for name in [MANIFEST, _UPLOAD_MARK, *(set(old_names) - set(new_names))]:
            remove_file(self.folder / name)
        for name in reversed(new_names):
            if not copy_file(new / name, self.folder / name) and name != REPORT:
                raise JobError(new / name, "this file has gone", "Run this again.")

    def _settle(self) -> RunRecord:
        """Completes or undoes a change that has begun, and deletes what the record has dropped."""
        stored = self._stored_record()
        if stored and (switch := stored.switch):
            new, old = self.slot(switch.source), self.slot(switch.backup)
            if not self._has_happened(switch):
                self._undo(new, old)
            elif not is_remote(self.folder):
                self._return_users_files(new, old)
                if new.exists():
                    new.rename(old)
        record, slots = self.record(), names_in(self._history)
        runs = [
            replace(run, slot="") if run.slot.isdecimal() and run.slot not in slots else run
            for run in record.runs
        ]
        if replace(record, runs=runs) != stored:
            self._write_record(record := record.stamped(runs))
        for name in slots - {run.slot for run in record.runs}:
            if name.isdecimal():
                _remove_output(self._history / name)
        if not is_remote(self.folder):
            with contextlib.suppress(OSError):
                self._history.rmdir()
        return record

    def _undo(self, new: Path, backup: Path) -> None:
        old = manifest_in(backup)
        if not is_remote(self.folder):
            if backup.exists() and not self.folder.exists():
                backup.rename(self.folder)
            self._return_users_files(new, backup)
        elif manifest_in(self.folder) is None:
            for name in set(_files_of(new)) - set(_files_of(backup)):
                remove_file(self.folder / name)
            for name in reversed(_files_of(backup)):
                # The store may be refusing to write the very file that has not changed.
                if old and not _is_intact(self.folder / name, old):
                    copy_file(backup / name, self.folder / name)

    def _link_users_files(self, new: Path, aside: Path) -> None:
        """Shows the user's own files in the new output too, so that no crash can hide them.

        A folder cannot have a hard link. A symbolic one stands in, and leads to where the swap will
        have put it `aside`.
        """
        for name in _users_files(self.folder) - names_in(new):
            try:
                os.link(self.folder / name, new / name, follow_symlinks=False)
            except OSError:
                with contextlib.suppress(OSError):
                    (new / name).symlink_to(aside / name)

    def _return_users_files(self, *slots: Path) -> None:
        """Leaves the user's files in the output folder, and no link to them in a switch's slots."""

        def is_stand_in(path: Path) -> bool:
            return path.is_symlink() and path.readlink() in [slot / path.name for slot in slots]

        for aside in (slot / name for slot in slots for name in _users_files(slot)):
            own = self.folder / aside.name
            if is_stand_in(own) and not _exchange(aside, own):
                own.unlink()
            if is_stand_in(aside):
                aside.unlink()
            elif not os.path.lexists(own):
                aside.rename(own)
            elif os.path.samestat(aside.lstat(), own.lstat()):
                aside.unlink()

    def _has_happened(self, switch: Switch) -> bool:
        return checksum(folders.read_file(self.folder / MANIFEST) or b"") == switch.digest

    def _stored_record(self) -> RunRecord | None:
        data = folders.read_file(self._record_path)
        return None if data is None else decode_record(data, self._record_path)

    def _write_record(self, record: RunRecord) -> None:
        data = msgspec.json.format(msgspec.json.encode(record))
        folders.write_file(self._record_path, data)

    def _record_from_manifests(self) -> RunRecord:
        """Works out the record of a folder that has none, such as one that release 0.1 wrote."""
        slots = [*sorted(name for name in names_in(self._history) if name.isdecimal()), ""]
        runs: list[Run] = []
        for slot in slots:
            if manifest := manifest_in(self.slot(slot) if slot else self.folder):
                again = bool(runs) and runs[-1].job_id == manifest.job_id
                run = replace(runs[-1], is_refresh=True) if again else Run.of(manifest)
                runs.append(replace(run, slot=slot))
        rejected = manifest_in(self.slot(HELD_BACK))
        if rejected and all(run.job_id != rejected.job_id for run in runs):
            # A job's id starts with its time, to the second.
            at = sum(run.job_id[:15] <= rejected.job_id[:15] for run in runs)
            runs.insert(at, replace(Run.of(rejected), state="held_back", slot=HELD_BACK))
        return RunRecord(runs=runs)

    def _free_slot(self) -> str:
        numbers = [int(name) for name in names_in(self._history) if name.isdecimal()]
        return f"{max(numbers, default=0) + 1:06}"

    def _store(self, draft: Path, slot: str) -> None:
        if is_remote(self.folder):
            _copy_files(draft, self.slot(slot), _files_of(draft))
        else:
            self._make_history()
            sync_file(draft)
            draft.rename(self.slot(slot))
            sync_file(self.slot(slot).parent)

    def _clear_held_back(self) -> None:
        _remove_output(folder := self.slot(HELD_BACK))
        if not is_remote(folder) and folder.exists():
            # What is left is the user's.
            self._make_history()
            folder.rename(self.slot(self._free_slot()))

    def _make_history(self) -> None:
        self._history.mkdir(exist_ok=True)
        self._copy_permissions(self._history)

    def _copy_permissions(self, folder: Path) -> None:
        """Gives a local folder the published one's owner, mode and access control lists."""
        if not is_remote(self.folder) and self.folder.is_dir():
            status = self.folder.stat()
            for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                with contextlib.suppress(PermissionError):
                    os.chown(folder, *owner)
            with contextlib.suppress(PermissionError):
                shutil.copystat(self.folder, folder)
                os.utime(folder)


def _remove_if_abandoned(draft: Path) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, held := os.open(draft, os.O_RDONLY))
        # An empty draft may be so new that its process has yet to lock it.
        is_abandoned = bool(os.listdir(held))
        try:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            is_abandoned = False
        if is_abandoned or time.time() - os.fstat(held).st_mtime > _ABANDONED_SECONDS:
            shutil.rmtree(draft, ignore_errors=True)


def _files_of(folder: Path) -> list[str]:
    """The files that we wrote in an output folder, with the manifest first."""
    manifest = manifest_in(folder)
    return [MANIFEST, *manifest.file_names] if manifest else []


def _users_files(folder: Path) -> set[str]:
    return names_in(folder) - set(_files_of(folder))


def _is_intact(path: Path, manifest: EmbeddingsManifest) -> bool:
    with reaching(str(path)):
        names = names_in(path.parent)
        return path.name in names and file_checksum(path) == manifest.files.get(path.name)


def _copy_files(source: Path, target: Path, names: list[str]) -> None:
    """The manifest goes first, so that the files of a copy that breaks off are known as ours."""
    for name in names:
        folders.make_folder(target)
        copy_file(source / name, target / name)


def _remove_output(folder: Path) -> None:
    if not is_remote(folder) and folder.is_symlink():
        # Release 0.1 moved a link here in place of its target, which is the user's.
        folder.unlink()
        return
    for name in reversed(_files_of(folder)):
        remove_file(folder / name)
    if not names_in(folder):
        with contextlib.suppress(OSError, ValueError):
            folder.rmdir()


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step. Returns False on a file system that cannot, such as NFS."""
    swap = ctypes.CDLL(None).renameat2
    return swap(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0
