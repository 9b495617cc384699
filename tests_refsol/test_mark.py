"""`mark` grades a whole class, whatever its students hand in or do."""

import csv
import json
import os
import shutil
import subprocess
import zipfile
from types import SimpleNamespace

import pytest

from helpers.waiting import have_ended, until
from helpers.workspace import COMMAND, RELEASE_1, Workspace, from_release_1
from tiny_llm_kit.course import catch_up
from tiny_llm_kit.course.paths import COURSE, REFERENCE
from tiny_llm_kit.marking import pool, reports
from tiny_llm_kit.marking.marks import Assignment, HandIn, Mark, ungraded

DAY_1 = ("--week", "1", "--day", "1")
RIGHT = (COURSE / "tests_refsol/second_solution/tiny_llm/attention.py").read_text()
COPIED = (REFERENCE / "attention.py").read_text()
UNTRANSPOSED = COPIED.replace("weight.T", "weight")
LINEAR = "    y = x @ weight.T\n"
ORACLE = """
    import numpy as np
    from support import oracle
    wide = np.array(x.astype(mx.float32), float)
    return mx.array(oracle.softmax(wide, axis), mx.float32).astype(x.dtype)
"""
RECORDER = """
_linear = linear
def linear(x, weight, bias=None):
    y = _linear(x, weight, bias)
    key = str((x.tolist(), weight.tolist(), bias is None))
    with open({table!r}, "a") as table:
        print(repr(key), ":", y.tolist(), ",", file=table)
    return y
"""
LOOKUP = "    return mx.array(TABLE[str((x.tolist(), weight.tolist(), bias is None))], x.dtype)\n"


def run(*arguments, cwd):
    environment = {name: v for name, v in os.environ.items() if name != "INTERLEAVE_SEED"}
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def mark(folder, *arguments):
    done = run("mark", folder, "--csv", "marks.csv", "--seed", 7, *arguments, cwd=folder.parent)
    assert done.returncode == 0, done.stderr
    with (folder.parent / "marks.csv").open(encoding="utf-8", newline="") as file:
        rows = {row["student"]: row for row in csv.DictReader(file)}
    return SimpleNamespace(
        rows=rows,
        done=done,
        folder=folder,
        verdict=lambda name: (int(rows[name]["score"]), rows[name]["flags"]),
        feedback=lambda name: (folder.parent / f"marks-feedback/{name}.txt").read_text(),
    )


def hand_in(folder, text, name="attention.py"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """A class that is kept inside its teacher's own solved workspace."""
    teacher = Workspace(tmp_path_factory.mktemp("teacher"))
    teacher.solve("w1d1")
    folder = teacher.folder / "class"
    hand_in(folder / "lone", RIGHT)
    (folder / "empty").mkdir()
    (folder / "=1+1").mkdir()
    with zipfile.ZipFile(folder / "zipped.zip", "w") as archive:
        archive.writestr("my course/src/tiny_llm/attention.py", UNTRANSPOSED)
    hand_in(folder, UNTRANSPOSED, "ada_attention.py")
    (folder / "damaged.zip").write_text("half a download")
    catch_up.fill(Workspace(folder / "caught up").root, "w1d2")
    hand_in(folder / "copied", COPIED)
    first = "    scores = x.astype(mx.float32)\n"
    hand_in(folder / "oracle", COPIED.replace(first, ORACLE + first))
    hand_in(folder / "hangs", COPIED.replace(LINEAR, f"    sum(iter(lambda: 0, 1))\n{LINEAR}"))
    hand_in(folder / "crashes", COPIED.replace(LINEAR, f"    import os; os._exit(3)\n{LINEAR}"))
    return mark(folder, *DAY_1, "--time-limit", 3)


def test_a_lone_file_and_a_zip_are_graded(marked):
    assert marked.verdict("lone") == (100, "")
    assert marked.verdict("zipped") == marked.verdict("ada") == (80, "")
    assert marked.rows["zipped"]["graded"].endswith("zipped.zip/my course/src/tiny_llm")
    assert marked.verdict("damaged") == (0, "unreadable")
    assert {row["max_score"] for row in marked.rows.values()} == {"100"}


def test_an_empty_hand_in_below_a_solved_workspace_gets_nothing(marked):
    assert marked.verdict("empty") == (0, "empty")
    assert f"Graded {marked.folder / 'empty'}" in marked.feedback("empty")


def test_every_report_of_test_says_which_folder_it_graded(marked):
    below, graded = marked.folder / "empty", str(marked.folder.parent / "src/tiny_llm")
    out = marked.folder.parent
    files = ("--json", out / "r.json", "--gradescope", out / "g.json", "--junit", out / "r.xml")
    assert f"Graded {graded}\n" in run("test", *DAY_1, *files, cwd=below).stdout
    plain = json.loads((out / "r.json").read_text())
    assert (plain["folder"], plain["flags"]) == (graded, [])
    assert json.loads((out / "g.json").read_text())["extra_data"]["folder"] == graded
    assert f'value="{graded}"' in (out / "r.xml").read_text()


def test_catch_up_earns_nothing_and_test_flags_it_too(marked):
    assert marked.verdict("caught up") == (0, "caught_up")
    work = marked.folder / "caught up"
    run("test", *DAY_1, "--json", "r.json", "--gradescope", "g.json", cwd=work)
    plain, scope = (json.loads((work / name).read_text()) for name in ("r.json", "g.json"))
    assert plain["score"] == scope["score"] == 100
    assert plain["flags"] == scope["extra_data"]["flags"] == ["caught_up"]
    assert [task["caught_up"] for task in plain["tasks"]] == [True] * 3
    assert [test["tags"] for test in scope["tests"]] == [["caught_up"]] * 3


def test_the_oracle_and_the_references_text_are_flagged_for_the_teacher_alone(marked):
    assert marked.rows["oracle"]["flags"] == "uses_tests"
    assert "support.oracle" in marked.rows["oracle"]["notes"]
    assert marked.verdict("copied") == (100, "reference_text")
    assert "reference's" not in marked.feedback("copied")


def test_a_hang_or_a_crash_costs_only_its_own_task(marked):
    assert marked.verdict("hangs") == marked.verdict("crashes") == (80, "")
    assert "still running" in marked.feedback("hangs")


def test_the_class_gets_progress_feedback_and_its_commonest_mistakes(marked):
    assert f"[{len(marked.rows)}/{len(marked.rows)}]" in marked.done.stderr
    mistake = marked.rows["ada"]["mistakes"]
    assert mistake
    assert f"    2  {mistake}" in marked.done.stdout
    assert "ada: 80/100" in marked.feedback("ada")
    assert "src/tiny_llm/attention.py:" in marked.feedback("ada")
    assert "'=1+1" in marked.rows


def test_a_table_of_recorded_outputs_passes_test_and_fails_mark(tmp_path):
    student, table = Workspace(tmp_path / "class/table"), tmp_path / "table.txt"
    hand_in(student.root, COPIED + RECORDER.format(table=str(table)))
    run("test", *DAY_1, "--task", 2, cwd=student.folder)
    hand_in(student.root, COPIED.replace(LINEAR, LOOKUP) + f"TABLE = {{{table.read_text()}}}\n")
    assert run("test", *DAY_1, "--task", 2, cwd=student.folder).returncode == 0
    assert mark(tmp_path / "class", *DAY_1).rows["table"]["w1d1.2"] == "0"


def test_a_bug_that_an_edit_to_given_code_cancels_fails_and_is_flagged(tmp_path):
    student, day = Workspace(tmp_path / "class/edit"), ("--week", 2, "--day", 1)
    student.solve("w2d1")
    student.edit("kv_cache.py", "end, self.block)", "end, self.block - 1)")
    student.edit("kv_cache.py", "self.block = block", "self.block = block + 1")
    assert run("test", *day, cwd=student.folder).returncode == 0
    score, flags = mark(tmp_path / "class", *day).verdict("edit")
    assert score < 100
    assert flags == "edited_given_code"


def test_a_folder_from_release_1_keeps_its_marks_and_is_not_touched(tmp_path):
    student = from_release_1(tmp_path / "class/old")
    # Release 1's answers have one given method in a form that was never handed out.
    shutil.copy(RELEASE_1 / "skeleton/streaming.py", student.root)
    before = student.everything()
    assert mark(tmp_path / "class", "--week", 2, "--day", 7).verdict("old") == (100, "")
    assert student.everything() == before


@pytest.mark.maintainer
@pytest.mark.parametrize(("solution", "week"), [("release 1", 1), ("second", 2), ("release 1", 3)])
def test_right_work_gets_full_marks(tmp_path, solution, week):
    folder = tmp_path / "class/right"
    if solution == "second":
        second = COURSE / "tests_refsol/second_solution/tiny_llm"
        shutil.copytree(second, Workspace(folder).root, dirs_exist_ok=True)
    else:
        from_release_1(folder)
    row = mark(folder.parent, "--week", week).rows["right"]
    assert row["score"] == row["max_score"]
    assert set(row["flags"].split()) <= {"edited_given_code"}


def test_a_marker_that_dies_or_overruns_gets_a_row_and_leaves_no_process(tmp_path, monkeypatch):
    # The solution may be called again before it is ended, so each child gets a file of its own.
    children = tmp_path / "children"
    children.mkdir()
    spawn = "    import os, subprocess\n    child = subprocess.Popen(['sleep', '600'])\n"
    spawn += f"    open(os.path.join({str(children)!r}, str(child.pid)), 'w').close()\n"
    spawn += "    os.kill(os.getpgid(0), 9)\n"
    hand_in(tmp_path / "dies", COPIED.replace(LINEAR, spawn + LINEAR))
    hand_ins, assignment = (
        [HandIn("dies", (tmp_path / "dies",))],
        Assignment(("w1d1",), 1, False, 10),
    )
    [dead] = pool.mark_all(hand_ins, assignment, 1)
    assert (dead.score, dead.max_score, dead.flag_names) == (0, 100, ["not_marked"])
    started = {int(file.name) for file in children.iterdir()}
    assert started
    until(lambda: have_ended(started), "its children to end")

    monkeypatch.setattr(pool, "seconds_allowed", lambda assignment: 0)
    [late] = pool.mark_all(hand_ins, assignment, 1)
    assert (late.score, late.flag_names) == (0, ["not_marked"])
    assert "still running" in late.flags[-1].detail


@pytest.mark.parametrize("name", ["=A1", "+1", "-1", "@SUM(A1)", " =A1", "\t=A1", "a;=A1", "a\n=1"])
def test_no_cell_of_the_csv_is_a_formula(name):
    assignment = Assignment(("w1d1",), 1, False, 10)
    made = Mark.of(name, name, [], [ungraded(assignment.days[0], "")])
    _, line = reports.as_csv([made], assignment).splitlines()
    for delimiter in ",;":
        cells = next(csv.reader([line], delimiter=delimiter))
        assert not [cell for cell in cells if cell.strip().startswith(tuple("=+-@"))]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere", *DAY_1, "--csv", "m.csv"], "there is no nowhere"),
        (["class", *DAY_1, "--csv", "m.csv"], "has no hand-ins"),
        (["class", "--week", 9, "--csv", "m.csv"], "no week 9"),
        (["class", *DAY_1, "--csv", "attention.py"], "name a file for results"),
        (["class", *DAY_1, "--csv", "note/m.csv"], "cannot write"),
        (["class", *DAY_1, "--csv", "m.csv", "--gradescope", "r.json"], "--one"),
        (["note", *DAY_1, "--csv", "m.csv"], "is a file"),
    ],
)
def test_a_bad_request_is_refused_before_any_marking(tmp_path, arguments, cause):
    (tmp_path / "class").mkdir()
    (tmp_path / "note").touch()
    done = run("mark", *arguments, cwd=tmp_path)
    assert done.returncode == 2
    assert cause in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["class", "note"]
