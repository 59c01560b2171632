import compileall
import os
from pathlib import Path

import pytest

# No test contacts anything but loopback and the package sources that this machine is set up for.
os.environ["ENVBUILD_MIRRORS_ONLY"] = "1"


# Also large. Most repeat what another test does, on the other engine or in another way.
_REPEATS = {
    "test_podman_on_path_is_used_where_docker_does_not_answer",
    "test_the_printed_command_builds_it",
    "test_an_installed_copy_makes_the_same_image[git]",
    "test_an_interrupted_build_leaves_nothing[docker-SIGTERM]",
    "test_an_interrupted_build_leaves_nothing[embedded-SIGTERM]",
    "test_an_interrupted_build_leaves_nothing[embedded-SIGINT]",
    "test_prune_all_leaves_the_images_of_others[embedded]",
    "test_one_more_package_reuses_every_layer_below_it[embedded]",
    "test_a_package_that_does_not_import_fails_and_gets_no_tag[embedded]",
    "test_a_failed_step_is_shown_with_its_last_lines_and_its_log[embedded]",
    "test_prune_removes_what_an_upgrade_replaced[embedded]",
    "test_an_enclosed_image_needs_no_network_and_renames_nothing[embedded]",
    "test_a_shell_and_what_is_granted[embedded]",
    "test_an_old_python_gets_its_packages_and_their_bytecode[3.6-__cached__]",
    "test_a_build_names_each_fault_of_its_index_and_then_succeeds[embedded]",
    "test_a_build_ends_with_its_envbuild[docker-SIGINT]",
    "test_a_build_ends_with_its_envbuild[embedded-SIGKILL]",
    "test_prune_waits_for_a_build_or_leaves_it_alone[embedded]",
    "test_a_proxy_an_authority_a_password_and_a_read_only_folder[embedded]",
    "test_an_interrupted_build_spares_the_one_beside_it",
    "test_a_sealed_image_verifies_and_its_neighbour_builds_one_layer[docker]",
    "test_a_lock_is_kept_until_upgrade",
    "test_prune_takes_only_an_images_own_layers_out_of_the_cache[docker]",
    "test_requiring_a_gpu_where_there_is_none_fails",
    "test_a_closed_network_renders_matlab_and_pulls_nothing",
    "test_the_full_set_passes[tensorflow-cpu==2.20.0-more0]",
    "test_an_enclosed_image_needs_no_network_and_renames_nothing[docker]",
    "test_a_build_for_the_cpu_and_then_numpy_2_under_it",
    "test_a_worker_that_joins_late_shares_the_work_and_its_error_is_tried_elsewhere",
    "test_a_published_port_answers_and_ending_envbuild_ends_the_container[embedded]",
    "test_the_binaries_show_that_torch_has_left_pascal",
    "test_finished_images_go_when_the_disk_is_low_but_not_those_that_make_gave",
}

# These use Docker, but nothing that its other tests have built.
_SELF_CONTAINED = {"test_planted.py"}


def pytest_sessionstart():
    # As an install does. Under PYTHONDONTWRITEBYTECODE each command would compile envbuild anew.
    compileall.compile_dir(Path(__file__).parents[1] / "envbuild", quiet=2)


def pytest_itemcollected(item):
    if item.name in _REPEATS:
        item.add_marker(pytest.mark.large)
    item.add_marker(pytest.mark.xdist_group(_group(item)))


def _group(item):
    """Tests that share built layers stay in one process. The next group goes to the first free."""
    engine = item.callspec.params.get("user") if hasattr(item, "callspec") else None
    engine = engine or next((n for n in ("docker", "embedded") if n in item.fixturenames), None)
    if engine and item.path.name not in _SELF_CONTAINED:
        return engine
    return item.path.stem if item.path.parent.name == "integration" else "others"


@pytest.fixture(scope="session")
def shared_cases():
    """A folder of cases from public bug reports, which is not part of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "cases"
    if not folder.is_dir():
        pytest.skip("there is no ../shared/cases")
    return folder
