import gc
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import settings

import standin
from tiny_llm_kit.blas import use_fast_blas

use_fast_blas()  # Before any test imports MLX.
gc.set_threshold(700, 10, 1000)  # Full collections go through every cached syntax tree.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


# As if each had the mark `slow`, with this for its `but`.
SLOW = {
    "test_a_rank_that_dies_ends_its_requests_and_leaves_no_process": "0-pipeline",
    "test_a_replica_that_stops_or_dies_is_started_again": "kill",
    "test_a_server_leaves_no_process_behind_whoever_is_killed": "direct-the front",
    "test_the_pools_grow_and_shrink_together_under_any_mix_of_sampling": "data-CPU",
    "test_three_ranks_each_hold_only_their_share": "tensor_parallel_size-4",
    "test_ctrl_c_finishes_what_has_begun_and_exits": "one",
    "test_two_hundred_clients_get_their_own_text_while_a_third_leave": None,
    "test_a_queued_stream_gets_comments_and_its_connection_lasts_for_another_request": None,
    "test_generate_runs_the_learners_code_on_every_rank_of_a_host_file": None,
    "test_every_mode_gives_one_processs_tokens_through_preemptions_and_aborts": "pipeline",
    "test_ranks_score_as_one_process_does": "tensor",
    "test_a_loop_in_a_learners_translation_is_placed_and_costs_only_its_request": None,
    "test_a_rank_that_loops_is_named_with_its_line": None,
    "test_bench_loads_our_server_and_mlx_lms": None,
    "test_hint_reveals_a_little_more_each_time": None,
    "test_colour_is_for_a_terminal_that_wants_it": "-True-command0",
    "test_a_message_names_the_command_that_works_where_it_is_shown": None,
    "test_pytest_borrows_earlier_days_and_passes_right_work": "tests",
    "test_neither_sides_change_to_another_file_is_dropped": None,
    "test_the_steps_for_a_clone_that_has_no_update_command_yet": None,
    "test_with_upstream_out_of_reach_it_says_how_to_go_on": None,
    "test_a_conflict_in_another_file_is_named_and_nothing_changes": "True",
    "test_a_folder_from_release_1_keeps_its_marks_and_is_not_touched": None,
    "test_a_bug_that_an_edit_to_given_code_cancels_fails_and_is_flagged": None,
    "test_a_step_waits_once_and_its_dispatches_do_not_grow_with_the_adapters": None,
    "test_each_request_gets_what_it_gets_alone": None,
    "test_long_answers_grow_the_pool_and_nobody_is_preempted": "1-None",
    "test_a_bad_entry_is_refused_in_one_line": "return weight-",
    "test_a_failing_linker_leaves_the_tasks_incomplete_and_doctor_discontent": None,
    "test_memory_settings_that_do_not_hold_fail": None,
    "test_any_mix_of_requests_slots_and_chunks": None,
    "test_a_learners_endless_loop_is_placed_and_health_fails_until_it_ends": None,
    "test_borrowed_code_calls_the_learners_and_isolate_rules_it_out": None,
    "test_any_body_is_refused_or_answered": None,
    "test_a_heavy_request_is_settled_within_a_gibibyte": None,
    "test_a_likely_repair_comes_first": None,
    "test_release_1s_folder_takes_tools_and_says_what_needs_an_update": None,
    "test_a_table_of_recorded_outputs_passes_test_and_fails_mark": None,
    "test_given_code_that_is_both_edited_and_outdated_is_named_every_time": None,
    "test_scripts_and_labs_get_full_float32_unless_the_user_chose": None,
    "test_a_toolchain_that_breaks_after_its_proof_is_blamed": None,
    "test_the_race_sizes_its_prompt_within_the_engines_limits": None,
    "test_with_256_files_everybody_is_served_or_told_to_wait": None,
    "test_a_client_that_reads_nothing_holds_up_nobody": None,
    "test_without_a_compiler_it_works_with_one_notice": None,
}


def pytest_addoption(parser):
    parser.addoption("--maintainer", action="store_true", help="also run what only CI owes")


def is_slow(item):
    """`slow(but=TEXT)` spares the cases that have that text in their id."""
    if mark := item.get_closest_marker("slow"):
        spared = mark.kwargs.get("but")
    elif item.originalname in SLOW:
        spared = SLOW[item.originalname]
    else:
        return "marked" in item.fixturenames  # It marks a whole class.
    return spared is None or spared not in item.name.partition("[")[2]


def pytest_collection_modifyitems(config, items):
    # Whoever names a file, or a test with -k, wants the slow ones too.
    is_chosen = config.getoption("-k") or any(".py" in argument for argument in config.args)

    def is_left_out(item):
        needs_standin = item.get_closest_marker("standin") or "metal" in item.fixturenames
        if needs_standin and sys.platform != "linux":  # A Mac has the real thing.
            return True
        is_for_ci = item.get_closest_marker("maintainer") or (is_slow(item) and not is_chosen)
        return is_for_ci and not config.getoption("--maintainer")

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """MLX is loaded here already, so a test for the stand-in runs in a process of its own."""
    if not pyfuncitem.get_closest_marker("standin") or standin.is_active():
        return None
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--maintainer", pyfuncitem.nodeid],
        cwd=pyfuncitem.config.rootpath,
        env=os.environ | standin.environment(),
        capture_output=True,
        text=True,
    )
    if done.returncode or "1 passed" not in done.stdout:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
    return True


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Or else each collection goes through all that collecting and the earlier files have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def metal():
    """The variables under which a new process has the stand-in for Metal."""
    return standin.environment()


@pytest.fixture(scope="session")
def tiny():
    from tiny_llm_ref import load

    return load("tiny")


@pytest.fixture(scope="session")
def tiny_in_bfloat16(tmp_path_factory):
    from helpers.checkpoints import save_tiny_in_bfloat16

    return str(save_tiny_in_bfloat16(tmp_path_factory.mktemp("models") / "tiny"))


@pytest.fixture
def release_1(tmp_path):
    """A finished course from release 1."""
    from helpers.workspace import from_release_1

    return from_release_1(tmp_path / "an old course")


@pytest.fixture
def blank(tmp_path):
    """A learner's workspace, as it is handed out."""
    from helpers.workspace import Workspace

    return Workspace(tmp_path / "a learner's course")


@pytest.fixture
def solved(blank):
    """A workspace with the reference copied over the skeleton."""
    from tiny_llm_kit.course.paths import REFERENCE

    shutil.copytree(REFERENCE, blank.root, dirs_exist_ok=True)
    return blank


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        installed = shutil.which("google-chrome") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=installed)
