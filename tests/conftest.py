import os

import hypothesis
import pytest
from harness import Processes
from s3_server import s3  # noqa: F401

# As the commands do: torch's idle threads must not spin.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

hypothesis.settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failing_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failing_a_skip_in_ci((yield))


def _failing_a_skip_in_ci(report):
    """CI installs all that the tests need, so there a skip would only hide a broken set-up."""
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"No test may be skipped: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("SHARDWALK_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def processes():
    with Processes() as started:
        yield started
