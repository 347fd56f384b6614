"""Run the tests in pieces, on a machine that has little time and lacks some packages. `python -m bench.gpu` uses it.

pytest -p tests.resume --done done.txt --seconds 60
"""

import os
import re
import time
from pathlib import Path

import pytest

_MISSING = re.compile(r"^E +ModuleNotFoundError: No module named '(?!tritonq|tests|bench)(\w+)'$", re.MULTILINE)


def pytest_addoption(parser):
    parser.addoption("--done", type=Path, required=True, help="skip the tests in this file, and add those that pass")
    parser.addoption("--seconds", type=float, default=float("inf"), help="skip the tests that would start after this")


def pytest_configure(config):
    config.pluginmanager.register(Progress(config))


class Progress:
    def __init__(self, config):
        self.path, self.deadline = config.option.done, time.monotonic() + config.option.seconds
        self.done = set(self.path.read_text().splitlines()) if self.path.exists() else set()
        self.is_worker = hasattr(config, "workerinput")  # of pytest-xdist, whose main process gets every report too
        self.not_passed, self.is_cut_short = set(), False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if item.nodeid in self.done:
            pytest.skip("it passed in an earlier run")
        if time.monotonic() > self.deadline:
            pytest.skip("out of time")

    def pytest_runtest_logreport(self, report):
        if not report.passed:
            self.not_passed.add(report.nodeid)
            self.is_cut_short |= report.skipped and "out of time" in report.longreprtext
        if report.when == "teardown" and report.nodeid not in self.not_passed and not self.is_worker:
            with self.path.open("a") as file:
                print(report.nodeid, file=file)

    def pytest_sessionfinish(self, session):
        if self.is_cut_short and session.exitstatus == pytest.ExitCode.OK and not self.is_worker:
            session.exitstatus = os.EX_TEMPFAIL


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skipped_if_a_package_is_missing((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skipped_if_a_package_is_missing((yield), item)


def _skipped_if_a_package_is_missing(report, node):
    if report.failed and (missing := _MISSING.search(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"Skipped: needs {missing[1]}")
    return report
