"""The decoder of a cache's index and footer, given any damage to them."""

import struct
from pathlib import Path

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwalk.graph.cache import read_shard

WHOLE = (Path(__file__).parents[1] / "fixtures" / "shard-format-1.bin").read_bytes()
INDEX_START = len(WHOLE) - 32 - struct.unpack("<Q", WHOLE[-32:-24])[0]
KEY = msgspec.json.decode(WHOLE[INDEX_START:-32])["key"]


@settings(max_examples=300)
@given(st.integers(INDEX_START, len(WHOLE)), st.integers(0, 40), st.binary(max_size=40))
def test_only_the_whole_file_is_taken(at, removed, added):
    damaged = WHOLE[:at] + added + WHOLE[at + removed :]
    for data in (WHOLE, damaged):
        Path("shard.bin").write_bytes(data)
        assert (read_shard(Path("shard.bin"), KEY) is not None) == (data == WHOLE)
