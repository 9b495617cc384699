"""The autograder for Gradescope, and the workflow that grades each push to GitHub."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from helpers.workspace import COMMAND
from tiny_llm_kit.course import handout
from tiny_llm_kit.course.paths import REFERENCE

DAY_1 = ("--week", "1", "--day", "1")


@pytest.fixture
def root(tmp_path):
    """Gradescope's /autograder, with the zip unpacked and a copied attention.py handed in."""
    made = tmp_path / "autograder.zip"
    subprocess.run([COMMAND, "gradescope", made, *DAY_1, "--seed", "5"], check=True)
    root = tmp_path / "auto grader"
    with zipfile.ZipFile(made) as archive:
        archive.extractall(root / "source")
        assert archive.getinfo("run_autograder").external_attr >> 16 & 0o111
    (root / "submission").mkdir()
    shutil.copy(REFERENCE / "attention.py", root / "submission")
    return root


def run_script(root, name):
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    environment["AUTOGRADER_ROOT"] = str(root)
    command = ["bash", root / "source" / name]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def results_of(root):
    run_script(root, "run_autograder")
    return json.loads((root / "results/results.json").read_text())


def test_the_autograder_goes_through_mark_and_always_leaves_results(root):
    assert results_of(root)["score"] == 0  # Nothing is installed yet.
    (root / "venv").mkdir()
    (root / "venv/bin").symlink_to(Path(COMMAND).parent)
    (root / "environment.sh").touch()
    results = results_of(root)
    assert results["score"] == sum(test["score"] for test in results["tests"]) == 100
    assert results["extra_data"]["flags"] == ["reference_text"]
    assert results["tests"][-1]["visibility"] == "hidden"
    assert (root / "results/marks.csv").read_text().rstrip().endswith(",5")
    (root / "submission/attention.py").unlink()
    assert results_of(root)["extra_data"]["flags"] == ["empty"]


@pytest.mark.maintainer
@pytest.mark.skipif(sys.platform != "linux", reason="Gradescope's images are Linux")
def test_the_autograder_sets_itself_up(root):
    done = run_script(root, "setup.sh")
    assert done.returncode == 0, done.stdout + done.stderr
    assert results_of(root)["score"] == 100


def test_test_leaves_gradescope_a_results_file_when_there_is_no_workspace(tmp_path):
    command = [COMMAND, "test", *DAY_1, "--gradescope", "results.json"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 2
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["score"] == 0
    assert "there is no src/tiny_llm" in results["output"]


def test_a_workspaces_workflow_installs_the_course_that_it_carries():
    files = handout.files()
    assert b"pip install vendor/*.whl" in files[handout.WORKFLOW]
    assert len([name for name in files if Path(name).match("vendor/*.whl")]) == 1


@pytest.mark.maintainer
def test_the_workflow_passes_actionlint():
    workflow = handout.files()[handout.WORKFLOW]
    done = subprocess.run(["actionlint", "-"], input=workflow, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()
