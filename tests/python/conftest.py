import os

import pytest

import aggswitch


@pytest.fixture(scope="session", autouse=True)
def plain_environment():
    """The tests reach only switches that they start, whatever the shell has set."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AGGSWITCH", "MASTER_", "GLOO_")) or name in ("RANK", "WORLD_SIZE"):
                patch.delenv(name)
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def switch():
    with aggswitch.Switch() as switch:
        yield switch


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"a test may not skip in CI: {report.longrepr[2]}"
    return report
