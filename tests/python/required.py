"""With WARPWELD_SKIP_ONLY_GPU set, a test may be skipped only for what CI cannot install."""

import os

import pytest

EXCUSES = ("GPU", "WARPWELD_SHARED")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if "WARPWELD_SKIP_ONLY_GPU" not in os.environ or reporter is None:
        return
    for report in reporter.stats.get("skipped", ()):
        _, _, reason = report.longrepr
        if not any(excuse in reason for excuse in EXCUSES):
            reporter.write(f"\nFAILED {report.nodeid}: it must run, but was {reason}")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
