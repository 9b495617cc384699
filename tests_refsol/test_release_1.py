"""A folder from release 1 keeps working with today's kit, updated or not, and by Metal's rules."""

import hashlib
import json
import shutil

import pytest

from helpers.serving import serving
from helpers.workspace import RELEASE_1, Workspace, from_release_1
from tiny_llm_kit.course import skeleton, updating
from tiny_llm_kit.course.exercises import all_exercises
from tiny_llm_kit.course.given_code import is_behind
from tiny_llm_kit.course.paths import COURSE
from tiny_llm_kit.course.solution import Solution
from tiny_llm_kit.course.syllabus import all_days, select_days
from tiny_llm_kit.grader.progress import Progress
from tiny_llm_kit.grader.results import Job
from tiny_llm_kit.grader.supervisor import grade
from tiny_llm_ref import SamplingParams
from tiny_llm_ref.engine import Engine

ONLY_LATER_WEEKS = "from the reference: week 4 days 1-6.\n"  # Day 7 is never borrowed.
LABS = sorted(path.stem for path in RELEASE_1.glob("labs/[!_]*.py"))
QUESTION = [{"role": "user", "content": "the fox"}]


@pytest.fixture(scope="module")
def answer(tiny):
    prompt = tiny[1].encode_chat(QUESTION)
    return Engine(*tiny).generate([prompt], SamplingParams(max_tokens=12))[0].text


@pytest.fixture(scope="module")
def updated(tmp_path_factory):
    folder = from_release_1(tmp_path_factory.mktemp("updated")).folder
    updating.update(folder)
    assert not is_behind(folder)
    return folder


@pytest.fixture(params=["as released", "updated"])
def either(request, tmp_path):
    if request.param == "as released":
        return request.getfixturevalue("release_1")
    return Workspace.at(shutil.copytree(request.getfixturevalue("updated"), tmp_path / "an update"))


def test_the_frozen_files_have_not_changed():
    digest = hashlib.sha256()
    for path in sorted(filter(lambda path: path.is_file(), RELEASE_1.glob("*/*"))):
        digest.update(path.relative_to(RELEASE_1).as_posix().encode())
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    assert digest.hexdigest() == "897e4e035883b7c3c419581462241c64bac63cb360082d190ec2337f8c8f1ae5"


def assert_full_marks(workspace, week, env=None):
    done, _ = workspace.grade("--own", "--week", week, env=env)
    results = json.loads((workspace.folder / "results.json").read_text())
    assert (results["score"], results["borrowed"]) == (700, []), done.stdout


@pytest.mark.slow(but="as released-3")
@pytest.mark.parametrize("week", [1, 2, 3])
def test_it_scores_100_on_every_day(either, week):
    assert_full_marks(either, week)


@pytest.mark.slow
def test_week_4_can_be_done_in_it_once_it_is_updated(updated, tmp_path):
    workspace = Workspace.at(shutil.copytree(updated, tmp_path / "an update"))
    workspace.grade("--week", 4)
    results = json.loads((workspace.folder / "results.json").read_text())
    assert {task["status"] for task in results["tasks"]} == {"not_started"}
    for day in range(1, 8):
        workspace.solve(f"w4d{day}")
    assert_full_marks(workspace, 4)


@pytest.mark.slow(but="1")
@pytest.mark.parametrize("week", [1, 2, 3])
def test_todays_answers_can_be_borrowed_into_its_files(tmp_path, week):
    old = from_release_1(tmp_path, answered=False)
    lent = Solution(old.root, frozenset(all_exercises()))
    jobs = [Job.whole_day(day, lent) for day in select_days(week, None)]
    assert {result.day.id: result.score for result in grade(jobs) if not result.passed} == {}


def test_its_blank_skeleton_updates_to_todays(tmp_path):
    old = from_release_1(tmp_path, answered=False)
    assert old.run("update").returncode == 0
    assert old.contents() == {name: text.encode() for name, text in skeleton.generate().items()}


@pytest.mark.slow
def test_its_progress_opens_whole(release_1):
    stored = (RELEASE_1 / "stored" / "progress.json").read_bytes()
    path = release_1.folder / ".interleave" / "progress.json"
    path.parent.mkdir()
    path.write_bytes(stored)
    progress = Progress(release_1.folder, pytest.fail)
    assert progress.another_hint(all_days()["w1d2"].task(1)) == 3
    assert json.loads(path.read_text())["days"] == json.loads(stored)["days"]
    # The tests have changed since, so each verdict is stale, and `progress` renews it.
    days = [all_days()[name] for name in json.loads(stored)["days"]]
    assert [progress.statuses(day) for day in days] == [None] * len(days)
    assert release_1.run("progress").returncode == 0
    renewed = Progress(release_1.folder, pytest.fail)
    assert {day.id: renewed.statuses(day) for day in days} == {
        name: record["tasks"] for name, record in json.loads(stored)["days"].items()
    }
    assert renewed.another_hint(all_days()["w1d2"].task(1)) == 4


def test_its_lock_opens_whole_so_untouched_labs_are_replaced_and_edited_ones_kept(release_1):
    (release_1.folder / "labs/myth_always.py").write_text("mine")
    said = release_1.run("update").stdout
    labs = {path.name: path.read_bytes() for path in release_1.folder.glob("labs/*")}
    todays = {path.name: path.read_bytes() for path in COURSE.glob("labs/*.py")}
    assert labs == todays | {"myth_always.py": b"mine"}
    assert "labs/myth_always.py: you have changed it" in said


def test_todays_results_have_all_that_its_results_had(release_1):
    stored = json.loads((RELEASE_1 / "stored" / "results.json").read_text())
    week, day = stored["tasks"][0]["id"][1:4:2]
    release_1.grade("--week", week, "--day", day)
    now = json.loads((release_1.folder / "results.json").read_text())
    assert (now["format"], now.keys() >= stored.keys()) == (1, True)
    assert now["tasks"][0].keys() >= stored["tasks"][0].keys()


def test_it_is_told_that_it_is_behind_and_not_that_it_is_broken(release_1):
    done = release_1.run("doctor")
    assert done.returncode == 0, done.stdout
    assert "newer given code" in done.stdout
    (release_1.folder / "try.py").write_text(
        "from tiny_llm import load, engine\nengine.Engine(*load('tiny'), sampler=None)"
    )
    assert "newer given code" in release_1.run("lab", "try.py").stderr
    done = release_1.run("generate", "--solution", "mine", "--prompt", "hi", "--min-p", 0.1)
    assert (done.returncode, "newer given code" in done.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("week", [1, 2, 3])
def test_it_scores_100_on_every_day_under_the_standin(release_1, metal, week):
    assert_full_marks(release_1, week, metal)


# In week 3's labs the kit drives the given code, so there its age matters.
@pytest.mark.maintainer
@pytest.mark.parametrize(
    ("either", "lab"),
    [("updated", lab) for lab in LABS] + [("as released", lab) for lab in LABS if "w3" in lab],
    indirect=["either"],
)
def test_it_runs_its_own_labs(either, lab):
    done = either.run("lab", RELEASE_1 / f"labs/{lab}.py", env={"INTERLEAVE_MODEL": "tiny"})
    assert done.returncode == 0, done.stderr
    assert done.stdout
    assert ONLY_LATER_WEEKS in done.stderr


@pytest.mark.slow(but="as released-()")
@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--fused",),
        ("--prefill-step", 4),
        ("--tensor-parallel-size", 2),
        ("--pipeline-parallel-size", 2),
        ("--disaggregate",),
    ],
    ids=str,
)
def test_it_generates(either, answer, flags):
    asked = ("--model", "tiny", "--prompt", "the fox", "--max-tokens", 12)
    done = either.run("generate", "--solution", "mine", *asked, *flags)
    assert done.stdout == f"{answer}\n", done.stderr


def chat(workspace, env=None):
    with serving("--solution", "mine", cwd=workspace.folder, env=env) as server:
        chunks = server.client.chat.completions.create(
            model="tiny", messages=QUESTION, max_tokens=12, temperature=0, stream=True
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), server.log


def test_it_serves(either, answer):
    assert chat(either)[0] == answer


def test_it_serves_under_the_standin_with_a_gpus_settings(release_1, metal, answer):
    text, log = chat(release_1, metal)
    assert text == answer
    assert "max_num_batched_tokens=2048" in log


def test_it_runs_the_demo(release_1):
    flags = ("--model", "tiny", "--long-prompt-tokens", 300, "--html")
    done = release_1.run("demo", "--solution", "mine", *flags)
    assert "the same tokens" in " ".join(done.stdout.split()), done.stderr
