"""A short storm of every fault. benchmarks/chaos runs a thousand."""

import pytest
from chaos.storm import LOADING_FAULTS, WEIGHTS, Storm


@pytest.mark.slow
def test_a_load_comes_through_each_kind_of_fault(tmp_path):
    with Storm(tmp_path, seed=0, model="metapath2vec") as storm:
        for fault in LOADING_FAULTS:
            # A load can end before the call that a fault waits for.
            for _ in range(20):
                if not storm.fired[fault]:
                    storm.strike_a_load(fault)
        assert storm.fired == dict.fromkeys(LOADING_FAULTS, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "epochs", "methods"),
    [
        ("decoupled_gcn", 20, ("Push",)),
        ("als", 150, ("Exchange", "Overwrite")),
        ("metapath2vec", 40, ("Pairs", "Query", "Pull", "Overwrite")),
    ],
)
def test_a_job_comes_through_each_kind_of_fault(tmp_path, model, epochs, methods):
    with Storm(tmp_path, seed=0, model=model, epochs=epochs) as storm:
        for fault in WEIGHTS:
            storm.strike(fault, methods)
        assert storm.fired == dict.fromkeys(WEIGHTS, 1)
        storm.finish()
        assert any(proxy.repeated_pushes for proxy in storm.proxies) == ("Push" in methods)
    assert "File too large" in (tmp_path / "output.txt").read_text()
