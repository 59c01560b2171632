"""A stored result is found again by these digests, so they must not change between releases."""

from pathlib import Path

from envbuild.certification.run.project_changes import ProjectSnapshot

PROJECT = """
requires = ["pytest", "pytorch"]
[matrix]
torch = "2.8"
h5 = "1.0.0.x"
python = "latest"
[[targets]]
gpu = "T4"
driver = "535"
[[checks]]
run = "pytest -q"
"""


def test_the_question_of_a_combination(cells):
    assert cells(PROJECT)["torch2.8-h5-1.0.0.x-py.latest-t4-535"]["question"] == "0e77e8d44095f88a"


def test_the_question_of_an_existing_image(cells):
    found = cells(PROJECT, "--image", "app", "--ignore-lock")
    assert found["image-t4-535"]["question"] == "7a5665ba6bbfbd8b"


def test_the_digests_of_a_projects_files():
    Path("test_a.py").write_text("a\n")
    Path("data.txt").write_text("b\n")
    snapshot = ProjectSnapshot(Path("envbuild.toml"), Path("../results"))
    assert snapshot.folder_digest == snapshot.revision_digest == "268fd7cf84dcc006"
