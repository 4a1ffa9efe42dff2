"""Damage anywhere in a cache file is found."""

from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from shardwalk.graph.cache import FORMAT_VERSION, read_shard

WHOLE = (Path(__file__).parents[1] / "fixtures" / f"shard-format-{FORMAT_VERSION}.bin").read_bytes()


def is_taken(data):
    Path("shard.bin").write_bytes(data)
    return read_shard(Path("shard.bin"), "fixture") is not None


def test_a_flipped_bit_in_any_byte_is_found():
    assert is_taken(WHOLE)
    for at, byte in enumerate(WHOLE):
        assert not is_taken(WHOLE[:at] + bytes([byte ^ 1 << at % 8]) + WHOLE[at + 1 :]), at


@settings(max_examples=300)
@given(st.integers(0, len(WHOLE)), st.integers(0, 40), st.binary(max_size=40))
def test_bytes_that_are_added_or_removed_are_found(back, removed, added):
    at = len(WHOLE) - back
    damaged = WHOLE[:at] + added + WHOLE[at + removed :]
    assert is_taken(damaged) == (damaged == WHOLE)
