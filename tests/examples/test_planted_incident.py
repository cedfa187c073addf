import subprocess
import sys
from pathlib import Path

import pytest

from pplflow.analysis.check import check_store

DEMO = Path(__file__).parents[2] / "examples/planted_incident/demo.py"


@pytest.mark.slow
def test_both_planted_faults_are_found_in_a_real_training_run(tmp_path):
    done = subprocess.run([sys.executable, DEMO, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (check,) = check_store(str(tmp_path / "store"))
    assert {row.language for row in check.slices if row.verdict == "regressed"} == {"es"}
    assert all(i.first_bad.step > 920 for i in check.incidents if i.state != "recovered")
    assert 640 in [i.first_bad.step for i in check.incidents if i.state == "recovered"]
    assert "<h1>Regression</h1>" in (tmp_path / "report.html").read_text("utf-8")
