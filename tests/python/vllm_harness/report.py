"""Counts the cases that passed, failed and were out of scope, and decides the exit status."""

from collections import Counter, defaultdict
from collections.abc import Generator
from pathlib import PurePath

import pytest

OUT_OF_SCOPE = "out of scope"
KNOWN_FAILURE = "known failure"
PASSED, FAILED = "passed", "FAILED"


class Report:
    """A run succeeds if its only failures are known, and each of those is precise against f64."""

    def __init__(self) -> None:
        self.counts: defaultdict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
        self.unexpected: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and report.when != "call":
            return
        notes = dict(report.user_properties)
        if report.passed:
            outcome = PASSED, ""
        elif OUT_OF_SCOPE in notes:
            outcome = OUT_OF_SCOPE, str(notes[OUT_OF_SCOPE])
        elif KNOWN_FAILURE in notes and report.when == "call":
            outcome = FAILED, f"{notes[KNOWN_FAILURE]}; ours is precise against f64"
        else:
            # A case in scope that skips itself has not passed either.
            outcome = FAILED, "unexpected, see below"
            self.unexpected[report.nodeid] = report.longreprtext
        self.counts[PurePath(report.fspath).name][outcome] += 1

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        reported = sum(counts.total() for counts in self.counts.values())
        ran_all = reported >= session.testscollected > 0
        if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            is_good = ran_all and not self.unexpected
            session.exitstatus = pytest.ExitCode.OK if is_good else pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, None, None]:
        # This hides pytest's own tracebacks, so that those of known failures bury no other.
        failures = terminalreporter.stats.pop("failed", [])
        yield
        terminalreporter.stats.update({"failed": failures} if failures else {})
        write = terminalreporter.write_line
        totals: Counter[str] = Counter()
        for file, counts in sorted(self.counts.items()):
            write(file)
            for (outcome, reason), count in sorted(counts.items(), reverse=True):
                write(f"  {count:5} {outcome}" + (f": {reason}" if reason else ""))
                totals[outcome] += count
        for case, text in self.unexpected.items():
            write(f"\n{FAILED} {case}\n{text}")
        write(
            f"\n{totals[PASSED]} passed, {totals[FAILED]} failed "
            f"({len(self.unexpected)} unexpectedly), {totals[OUT_OF_SCOPE]} out of scope"
        )
