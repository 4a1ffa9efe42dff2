"""Opens a zip file or a workbook as a folder, whose parts are its files or its sheets."""

import contextlib
import csv
import fnmatch
import functools
import io
import zipfile
from collections.abc import Iterable, Iterator
from functools import partial
from typing import BinaryIO, cast

from shardwalk.config.reading import Format
from shardwalk.data.files import InputFile, Opener, checked_parts, is_data, list_files
from shardwalk.errors import UserError, excerpt
from shardwalk.paths import missing_extra

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}


def list_parts(path: str, given: Format | None = None) -> list[InputFile]:
    """The input's files that are not empty, with each archive replaced by what it holds."""
    files = list_files(path)
    return [part for file in files for part in _parts(file, given, len(files) == 1) if part.size]


def _parts(file: InputFile, given: Format | None, is_alone: bool) -> list[InputFile]:
    if not file.size:
        return []
    if file.suffix in _WORKBOOK_SUFFIXES:
        return _sheets(file)
    # Looking into every part of a folder would cost a request each, so there the name must tell.
    may_be_zip = is_alone or given in ("zip", "xlsx")
    if file.suffix == ".zip" or (may_be_zip and file.read(0, 4) == b"PK\3\4"):
        return _zip_members(file)
    if file.member:
        raise UserError(f"{file.path}/{file.member}", "no such file or folder", "Check the path.")
    return [file]


@contextlib.contextmanager
def _opened_zip(file: InputFile) -> Iterator[zipfile.ZipFile]:
    with file.open() as stored:
        try:
            archive = zipfile.ZipFile(stored)
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            cause = f"cannot be read as a zip file: {error}"
            raise UserError(file.path, cause, "Check that the file is whole.") from None
        yield archive


@contextlib.contextmanager
def _opened_member(file: InputFile, name: str) -> Iterator[BinaryIO]:
    with _opened_zip(file) as archive:
        try:
            member = archive.open(name)
        except (zipfile.BadZipFile, RuntimeError) as error:
            cause = f"{excerpt(name)} cannot be unpacked: {str(error)[-100:]}"
            raise UserError(file.path, cause, "Unpack it with another program first.") from None
        yield cast(BinaryIO, member)


def _zip_members(file: InputFile) -> list[InputFile]:
    with file.reading(), _opened_zip(file) as archive:
        sizes = {one.filename: one.file_size for one in archive.infolist() if not one.is_dir()}
    if _WORKBOOK_MEMBERS & sizes.keys():
        return _sheets(file)
    members = [
        _inside(file, name, sizes[name], open=partial(_opened_member, file, name))
        for name in _chosen(file, filter(is_data, sizes))
    ]
    return [
        part
        for member in checked_parts(members, file.path)
        for part in (_sheets(member) if member.suffix in _WORKBOOK_SUFFIXES else [member])
    ]


def _sheets(file: InputFile) -> list[InputFile]:
    texts = _sheets_as_csv(file)
    names = _chosen(file, texts)
    if len({texts[name].lstrip().partition(b"\n")[0] for name in names}) > 1:
        cause = f"its sheets hold different tables: {', '.join(map(excerpt, names[:10]))}"
        raise UserError(file.path, cause, f"Name one in the path, as in {file.path}/{names[0]}.")
    return [
        _inside(file, name, len(texts[name]), open=partial(io.BytesIO, texts[name]), is_sheet=True)
        for name in names
    ]


@functools.lru_cache(1)  # Several relations often share one workbook.
def _sheets_as_csv(file: InputFile) -> dict[str, bytes]:
    try:
        import python_calamine as calamine
    except ImportError:
        raise missing_extra(file.path, "xlsx", "python-calamine") from None
    texts = {}
    try:
        with file.reading(), file.open() as stored:
            content = io.BytesIO(stored.read())
        workbook = calamine.load_workbook(content)
        for about in workbook.sheets_metadata:
            if about.visible != calamine.SheetVisibleEnum.Visible:
                continue
            sheet = workbook.get_sheet_by_name(about.name)
            # A sheet with a single column holds notes.
            if sheet.start is not None and sheet.width > 1:
                # Empty lines stand for the empty rows on top, so that a line's number is its row's.
                text = io.StringIO()
                text.write("\n" * sheet.start[0])
                rows = (map(_cell_text, row) for row in sheet.to_python())
                csv.writer(text, lineterminator="\n").writerows(rows)
                texts[about.name] = text.getvalue().encode()
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        remedy = "Check that the file is whole and has no password, or save it as CSV."
        raise UserError(file.path, f"cannot be read as a workbook: {error}", remedy) from None
    return texts


def _cell_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        # A spreadsheet keeps 15 digits. A longer number is spelt so that it is refused as an id.
        return str(int(value)) if abs(value) < 1e15 else f"{value:.5e}"
    return str(value).replace("\r", " ").replace("\n", " ")


def _chosen(file: InputFile, names: Iterable[str]) -> list[str]:
    """The members that the input's path names: all, one, a folder's, or a glob's."""
    names, wanted = list(names), file.member
    if not wanted or wanted in names:
        return [wanted] if wanted else names
    chosen = [n for n in names if n.startswith(f"{wanted}/") or fnmatch.fnmatchcase(n, wanted)]
    if not chosen:
        remedy = f"It holds {', '.join(map(excerpt, names[:20]))}."
        raise UserError(file.path, f"there is no {excerpt(wanted)} in it", remedy)
    return chosen


def _inside(
    file: InputFile, name: str, size: int, open: Opener, is_sheet: bool = False
) -> InputFile:
    key, path = f"{file.key}/{name}", f"{file.path}/{name}"
    return InputFile(key, path, size, file.version, open, is_sheet=is_sheet, can_seek=False)
