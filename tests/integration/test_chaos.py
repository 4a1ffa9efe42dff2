"""A short storm of every fault. benchmarks/chaos runs hundreds."""

import pytest
from chaos.storm import WEIGHTS, Storm
from harness import community_hit_rate


@pytest.mark.slow
def test_a_job_comes_through_each_kind_of_fault(tmp_path):
    with Storm(tmp_path, "decoupled_gcn", epochs=20, seed=0) as storm:
        for fault in WEIGHTS:
            storm.strike(fault, row_calls=("Push",))
        assert storm.fired == dict.fromkeys(WEIGHTS, 1)
        assert storm.finish() == {"user": 480, "item": 320}
        assert sum(proxy.repeated_pushes for proxy in storm.proxies.values()) > 0
    logs = "".join(log.read_text() for log in tmp_path.glob("logs/job/*"))
    assert "File too large" in logs
    assert "Traceback" not in logs
    assert community_hit_rate() > 0.9


@pytest.mark.slow
def test_a_ranking_model_comes_through_them_too(tmp_path):
    with Storm(tmp_path, "als", epochs=300, seed=0) as storm:
        for fault in WEIGHTS:
            storm.strike(fault)
        assert storm.fired == dict.fromkeys(WEIGHTS, 1)
        assert storm.finish() == {"user": 480, "item": 320}
    assert "Traceback" not in "".join(log.read_text() for log in tmp_path.glob("logs/job/*"))
    assert community_hit_rate() > 0.9
