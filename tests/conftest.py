"""Rules that hold for every Python test."""

import os

import pytest

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def pytest_sessionfinish(session):
    """CI installs all that the tests need, so a skip there is a test that has stopped running."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") == "true" and reporter.stats.get("skipped"):
        reporter.write_line("\nA skipped test is a failure in CI.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
