"""What holds for the whole suite."""

import os

import pytest

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each of hundreds of processes would compile Paddock again.


def pytest_configure(config):
    # Files go out in order, the clusters first. By their number of tests, a few long ones would come last.
    config.option.loadscopereorder = False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return forbid_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skips_in_ci((yield))


def forbid_skips_in_ci(report):
    """A contributor may lack a program or a right. CI may lack only a card."""
    if report.skipped and os.environ.get("CI") == "true" and not report.nodeid.startswith("tests/gpu/"):
        report.outcome, report.longrepr = "failed", f"CI may not skip this test. {report.longrepr}"
    return report
