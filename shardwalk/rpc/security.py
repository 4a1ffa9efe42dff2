"""Loads the credentials that guard a cluster: the shared token, and optional TLS files."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from shardwalk.errors import UserError
from shardwalk.small_files import read_typed_file

TOKEN_VARIABLE = "SHARDWALK_TOKEN"


@dataclass(frozen=True)
class Security:
    """A process's credentials."""

    token: str = field(default="", repr=False)
    insecure: bool = False
    tls_dir: Path | None = None
    """A folder with ca.pem, and on a server cert.pem and key.pem."""

    @staticmethod
    def load(token_file: Path | None, insecure: bool, tls_dir: Path | None) -> "Security":
        token = read_typed_file(token_file) if token_file else os.environ.get(TOKEN_VARIABLE, "")
        if token_file and not token.strip():
            raise UserError(token_file, "the token file is empty", "Put a long random word in it.")
        return Security(token.strip(), insecure, tls_dir and tls_dir.absolute())

    def tls_file(self, name: str) -> bytes:
        assert self.tls_dir is not None
        return read_typed_file(self.tls_dir / name).encode()
