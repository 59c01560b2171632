"""Which of a folder's files leave the machine."""

import io
import os
import random
import subprocess
import tarfile
from pathlib import Path

import pytest

from envbuild.bundles.draft import ReproOptions, draft_bundle
from envbuild.bundles.sandbox import SandboxPermissions
from envbuild.indexes.settings import Sources
from envbuild.locking.sdists.local_packages import collect_folder_files
from envbuild.matrix.tables import load_matrix
from envbuild.projects.files import file_selection
from envbuild.util.errors import BadInputError
from tests.support.projects import GIT, commit, git, write_folder

PACKAGE = {"setup.py": "", "app/__init__.py": ""}


def write(files, where="."):
    return write_folder(Path(where), files if isinstance(files, dict) else dict.fromkeys(files, ""))


def plain(names):
    """Without the ignore files themselves."""
    return {name for name in names if not os.path.basename(name).startswith(".")}


def in_image(where=".", *include):
    return plain(collect_folder_files(Path(where).absolute(), include).members)


def in_copy(where=".", *include):
    content = file_selection.pack_project_files(Path(where), "work", include)
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return plain(member.name.removeprefix("work/") for member in archive if not member.isdir())


def in_bundle(where=".", *include, command=("true",)):
    paths = [Path(path) for path in (where, *include) if path]
    options = ReproOptions(Path("bug.tgz"), command, paths, SandboxPermissions(), 9)
    return plain(draft_bundle(options, Sources(), load_matrix()).contents.files)


everywhere = pytest.mark.parametrize("taken", [in_image, in_copy, in_bundle])


@pytest.fixture
def with_git(blank_machine):
    (blank_machine / "bin/git").symlink_to(GIT)


@everywhere
@pytest.mark.parametrize("setting", ["repository", "no repository", "no git program"])
def test_an_ignored_file_stays_out_until_it_is_named(taken, setting, request):
    write(PACKAGE | {".gitignore": "local_settings.py\n*.so\ndata/\n"})
    if setting != "no repository":
        commit(Path(), {})
    if setting != "no git program":
        request.getfixturevalue("with_git")
    write(["app/local_settings.py", "app/fast.so", "data/a/table.csv", "data/a/other.csv"])
    assert taken() == set(PACKAGE)
    named = ["app/fast.so", "data/a/table.csv"]
    assert taken(".", *named) == {*PACKAGE, *named}


@everywhere
@pytest.mark.usefixtures("with_git")
def test_another_users_repository_is_read_and_runs_nothing(taken, tmp_path):
    commit(Path(), PACKAGE | {".gitignore": "*.txt\n"})
    git(Path(), "config", "core.fsmonitor", f"echo > {tmp_path}/ran")
    write(["password-list.txt"])
    taken()
    assert not (tmp_path / "ran").exists()
    if os.geteuid() == 0:
        for path in (Path(), *Path().rglob("*")):
            os.chown(path, 4321, 4321)
    assert taken() == set(PACKAGE)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_repository", [True, False])
def test_the_ignore_files_above_and_below_a_package_apply(is_repository):
    write({".gitignore": "*.cfg\n/libs/app/top.py\n", "../home/.config/git/ignore": "mine.py"})
    if is_repository:
        commit(Path(), {})
    rules = {"app/.gitignore": "\ufeffinner.py\r\n!kept.cfg\r\n"}
    write(PACKAGE | rules, "libs/app")
    write(["a.cfg", "top.py", "mine.py", "inner.py", "app/inner.py", "app/kept.cfg"], "libs/app")
    assert in_image("libs/app") == {*PACKAGE, "inner.py", "app/kept.cfg"}


def test_info_exclude_and_the_users_settings_apply_in_a_linked_work_tree():
    commit(Path("main"), PACKAGE)
    git(Path("main"), "worktree", "add", "--quiet", "../linked")
    settings = {
        ".gitconfig": '[includeIf "gitdir:main/"]\npath = work.inc\n',
        "work.inc": "[core]\nexcludesFile = ~/excluded\n",
        "excluded": "mine.py\n",
    }
    write(settings, "../home")
    write({"main/.git/info/exclude": "scratch.py\n", "linked/scratch.py": "", "linked/mine.py": ""})
    assert in_image("linked") == set(PACKAGE)


@pytest.mark.parametrize("index_version", ["2", "4"])
def test_a_tracked_file_goes_along_whatever_pattern_it_matches(index_version):
    commit(Path(), PACKAGE | {"data/tracked.csv": "", "version.py": ""})
    git(Path(), "update-index", "--index-version", index_version)
    write({".gitignore": "data/\nversion.py\n", "data/.gitignore": "!*", "data/untracked.py": ""})
    assert in_image() == {*PACKAGE, "data/tracked.csv", "version.py"}
    Path(".git/index").write_bytes(Path(".git/index").read_bytes()[:50])
    assert in_image() == set(PACKAGE)


def test_a_submodule_has_rules_of_its_own(tmp_path):
    commit(tmp_path / "inner", {"kernel.h": "", ".gitignore": "local.py\n"})
    commit(Path(), PACKAGE | {".gitignore": "*.h\n"})
    git(Path(), "submodule", "--quiet", "add", str(tmp_path / "inner"), "third")
    write(["third/local.py", "third/new.h", "outer.h"])
    assert in_image() == {*PACKAGE, "third/kernel.h", "third/new.h"}


@pytest.mark.parametrize("rule", ["*", "vendor/", "/vendor/**"])
def test_a_package_that_the_repository_around_it_ignores_can_be_built(rule):
    commit(Path(), {"README": ""})
    write({".gitignore": f"{rule}\nlocal.py\n"})
    write(PACKAGE | {"local.py": "", "own.py": "", ".gitignore": "own.py"}, "vendor/app")
    assert in_image("vendor/app") == set(PACKAGE)


@pytest.mark.usefixtures("with_git")
def test_naming_a_folder_or_a_link_does_not_name_an_ignored_file():
    commit(Path(), {".gitignore": "private/\nlocal.py\n", "pkg/__main__.py": ""})
    write(["private/notes.txt", "pkg/local.py"])
    Path("pkg/alias.py").symlink_to("local.py")
    assert in_bundle("private") == set()
    assert in_bundle("pkg") == {"pkg/__main__.py"}
    assert in_bundle(None, command=["python", "-m", "pkg"]) == {"pkg/__main__.py"}


def test_untracked_credentials_are_not_sent_to_workers():
    commit(Path(), {"tests/server.pem": ""})
    write(["kaggle.json", "id_rsa"])
    assert in_copy() == {"tests/server.pem"}
    assert in_copy(".", "kaggle.json") == {"tests/server.pem", "kaggle.json"}


@pytest.mark.parametrize("seed", range(15))
def test_the_same_files_are_ignored_as_by_git(seed):
    chance = random.Random(seed)
    folders = ["", "a/", "b/", "a/b/", "a/b/c/"]
    names = [parent + name for parent in folders for name in ("x.py", "y.so", "c.txt", "d")]
    pieces = ["a", "b", "c", "*", "**", "*.py", "[xy].*", "?", "c*", "d"]

    def pattern():
        path = "/".join(chance.choices(pieces, k=chance.randint(1, 3)))
        return (
            chance.choice(["", "", "!"])
            + chance.choice(["", "/"])
            + path
            + chance.choice(["", "/"])
        )

    commit(Path(), dict.fromkeys(chance.sample(names, 2), ""))
    write(names)
    for parent in chance.sample(folders, 3):
        write({f"{parent}.gitignore": "\n".join(pattern() for _ in range(4))})
    listed = subprocess.check_output([GIT, "ls-files", "-co", "--exclude-standard"], text=True)
    assert in_copy() == plain(listed.split())


DOCKER_FILES = {"n.md", "N.MD", "docs/n.md", "docs/deep/n.md", "app/docs/x", "a[1]", "app/r.log"}


@pytest.mark.parametrize(
    ("rules", "excluded"),
    [
        ("*.md", {"n.md"}),
        ("**/*.md", {"n.md", "docs/n.md", "docs/deep/n.md"}),
        ("*/*.md", {"docs/n.md"}),
        ("docs", {"docs/n.md", "docs/deep/n.md"}),
        ("**/docs", {"docs/n.md", "docs/deep/n.md", "app/docs/x"}),
        ("docs/\n!docs/deep/n.md", {"docs/n.md"}),
        ("docs\n!**/deep", {"docs/n.md"}),
        ("!n.md\n*.md", {"n.md"}),
        ("\ufeff  /app/../n.md/ \r\n# N.MD\n.", {"n.md"}),
        ("a\\[1]\n[^a-z].??", {"a[1]", "N.MD"}),
        ("**.log", {"app/r.log"}),
        ("*\n!setup.py\n!app/*.py", DOCKER_FILES),
    ],
)
def test_dockerignore_follows_dockers_rules_and_governs_only_images(rules, excluded):
    write(PACKAGE | dict.fromkeys(DOCKER_FILES, "") | {".dockerignore": rules})
    assert in_image() == {*PACKAGE, *DOCKER_FILES} - excluded
    assert in_copy() == in_image(".", *excluded) == {*PACKAGE, *DOCKER_FILES}


def test_the_current_folders_dockerignore_covers_a_package_below_it():
    write({".dockerignore": "libs\n**/local.py\nlibs/app/big.bin\n"})
    write(PACKAGE | {"app/local.py": "", "big.bin": ""}, "libs/app")
    assert in_image("libs/app") == set(PACKAGE)


@pytest.mark.parametrize(
    ("rules", "said"), [("a[", "invalid pattern: 'a\\['"), ("*", "without its setup.py")]
)
def test_a_dockerignore_that_cannot_be_followed_is_refused(rules, said):
    write(PACKAGE | {".dockerignore": rules})
    with pytest.raises(BadInputError, match=said):
        in_image()


def test_a_package_keeps_its_large_files():
    write(PACKAGE | {"app/weights.bin": "x" * 6_000_000})
    assert in_image() == {*PACKAGE, "app/weights.bin"}
    os.truncate("app/weights.bin", 500_000_001)
    with pytest.raises(BadInputError, match=r"limit of 500 MB\. Its largest file is app/weights"):
        in_image()


@pytest.mark.parametrize("where", [".", "context"])
def test_a_context_rendered_into_the_package_is_not_packed_again(where):
    write(PACKAGE)
    write(["Dockerfile", "envbuild.lock", "installers/setup.sh", "layers/built/app-1.tar"], where)
    assert in_image() == set(PACKAGE)
