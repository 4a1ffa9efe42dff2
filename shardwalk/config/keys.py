"""The base class of every group of config keys, and the marks that a key can carry."""

from typing import Annotated, TypeVar

import msgspec

_Type = TypeVar("_Type")
OPERATIONAL = msgspec.Meta(extra={"operational": True})
Operational = Annotated[_Type, OPERATIONAL]
"""Marks a key that changes how a job runs, but not what it computes. A job resumes across these."""
# A folder name that cannot leave its parent or hide in it.
FOLDER_NAME = r"^[^./\x00-\x1f][^/\x00-\x1f]{0,199}\Z"


class Settings(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """A group of keys. The docstring under each field becomes its line in docs/config.md."""
