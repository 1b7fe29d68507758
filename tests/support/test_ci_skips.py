"""With CI=true, a test that would be skipped fails."""

import os
import sys

import pytest
from programs import ROOT, run

SKIPPED_TESTS = """
import pytest

@pytest.mark.skipif(True, reason="needs IPv6")
def test_marker(): ...

def test_call():
    pytest.skip("needs a browser")
"""


@pytest.mark.parametrize(("ci", "code", "summary"), [("true", 1, "1 failed, 1 error"), ("", 0, "2 skipped")])
def test_skip_fails_only_in_ci(tmp_path, ci, code, summary):
    (tmp_path / "test_skipped.py").write_text(SKIPPED_TESTS)
    environment = {**os.environ, "CI": ci, "PYTHONPATH": f"{ROOT}/tests:{ROOT}/tests/support:{ROOT}/loadtest/bench"}
    result = run(sys.executable, "-m", "pytest", "-ra", "-p", "conftest", cwd=tmp_path, env=environment, code=code)
    assert summary in result.stdout and "needs a browser" in result.stdout
