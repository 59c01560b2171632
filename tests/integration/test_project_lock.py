"""A lock in a repository gives the same image in a fresh clone."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from tests.support.marks import large
from tests.support.projects import commit, git, package
from tests.support.user import new_user, with_podman
from tests.support.wheels import Index

LIST_VERSIONS = (
    "import importlib.metadata as m; print(sorted((d.name, d.version) for d in m.distributions()))"
)


def lock_and_clone(author, index, clone):
    """Lock and commit a project, and clone it after its dependency has had a new release."""
    index.add("ebtest-cloned", "1.0")
    files = package("ebtest-app", install_requires=["ebtest-cloned"], code="WORD = 'first'")
    commit(author.folder, files | {".python-version": "3.12"})
    author("lock", "--gpu", "T4", "--driver", "535", "--extra-index-url", index.url)
    text = (author.folder / "envbuild.lock").read_text()
    for private in (index.password, "127.0.0.1", str(author.folder), "://"):
        assert private not in text
    commit(author.folder, {})
    git(author.folder, "clone", "--quiet", ".", str(clone))
    index.add("ebtest-cloned", "2.0")


def test_a_clone_with_an_empty_home_gets_the_locked_packages_and_its_own_code(docker, tmp_path):
    author = replace(docker, folder=tmp_path / "project")
    colleague = replace(docker, folder=tmp_path / "clone")
    colleague = colleague.with_env(ENVBUILD_HOME=str(tmp_path / "empty"))
    with Index(tmp_path / "index", password="correct-horse-battery") as index:
        lock_and_clone(author, index, colleague.folder)
        (colleague.folder / "ebtest_app/__init__.py").write_text("WORD = 'edited'")
        certificate = colleague.json("make", "--locked", "--extra-index-url", index.url)
    assert git(colleague.folder, "status", "--short") == "M ebtest_app/__init__.py"
    assert certificate["target"]["machines"][0]["compute_capability"] == "7.5"
    source = "import ebtest_app as a, ebtest_cloned as c; print(a.WORD, c.__version__)"
    image = certificate["image"]["ref"]
    # The engine's own command mounts nothing, so this is the code in the image.
    assert docker.engine("run", "--rm", "--network=none", image, "python", "-c", source) == (
        "edited 1.0\n"
    )
    colleague("prune", image)


@large
def test_a_clone_on_another_podman_gets_the_same_image_id(embedded, tmp_path):
    author = replace(embedded, folder=tmp_path / "project")
    # The path must be short enough for the engine's sockets.
    home = Path(tempfile.mkdtemp(prefix="eb-", dir="/tmp"))
    colleague = replace(new_user(home, "embedded"), folder=tmp_path / "clone")
    try:
        with Index(tmp_path / "index", password="correct-horse-battery") as index:
            lock_and_clone(author, index, colleague.folder)
            command = ("make", "--locked", "--extra-index-url", index.url)
            first, second = (user.json(*command)["image"] for user in (author, colleague))
        assert first["id"] == second["id"]
        versions = colleague.python(second["ref"], LIST_VERSIONS)
        assert "('ebtest-cloned', '1.0')" in versions
        author("prune", first["ref"])
    finally:
        with_podman(colleague).engine("rmi", "--all", "--force")
        shutil.rmtree(home, ignore_errors=True)
