"""The variables that turn CUDA on in a source build, from the matrix to the build's environment."""

import importlib

from envbuild.locking.sdists.build_switches import make_build_switches
from envbuild.matrix.tables import load_matrix
from envbuild.util.resources import data_path


def test_flash_attn_compiles_for_each_generation_and_downloads_no_wheel():
    switches = make_build_switches("flash-attn", "2.8.3", "8.6;8.9;9.0;12.0+PTX", load_matrix())
    assert switches["FLASH_ATTN_CUDA_ARCHS"] == "80;90;120"
    assert switches["FLASH_ATTENTION_FORCE_BUILD"] == "TRUE"


def test_every_row_of_the_matrix_can_be_filled_in():
    for package in load_matrix().packages.values():
        for row in package.source_builds:
            for value in row.variables.values():
                assert "{" not in value.format(architectures="86", generations="80")


def test_the_users_variables_win_and_their_cmake_options_come_last(monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.syspath_prepend(data_path("templates") / "builders")
    recipe = {
        "architectures": None,
        "switches": {"CMAKE_ARGS": "-DGGML_CUDA=on -DGGML_AVX2=on", "A": "ours", "B": "ours"},
        "variables": {"CMAKE_ARGS": "-DGGML_AVX2=off", "A": "theirs"},
    }
    env = importlib.import_module("build_wheel").build_environment(recipe)
    assert env["CMAKE_ARGS"] == "-DGGML_CUDA=on -DGGML_AVX2=on -DGGML_AVX2=off"
    assert (env["A"], env["B"]) == ("theirs", "ours")
