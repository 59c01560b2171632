"""A dependency comes from where its project says, and never from an index's namesake."""

import shutil
from pathlib import Path

import pytest

from envbuild.model.lock import read_lock
from tests.support import projects
from tests.support.projects import commit, write_folder, write_sdist
from tests.support.wheels import Index

FILE, FOLDER, EDITABLE = ("-r", "pyproject.toml"), (".",), ("-e", ".")
WAYS = pytest.mark.parametrize("way", [FILE, FOLDER], ids=["file", "folder"])
WORKSPACE = '[tool.uv.workspace]\nmembers = ["packages/*"]\n'


def project(name, *dependencies, more=""):
    return f'[project]\nname = "{name}"\nversion = "1.0"\ndependencies = {[*dependencies]}\n{more}'


def poetry(name, dependencies=""):
    start = f'[tool.poetry]\nname = "{name}"\nversion = "1.0"\n'
    return f"{start}[tool.poetry.dependencies]\n{dependencies}\n"


def write(files):
    return write_folder(Path.cwd(), files)


@pytest.fixture
def shelf(shelf, blank_machine):
    """With a stranger's release 9.0 under each name that the projects use."""
    for name in ("core", "utils"):
        shelf.add(name, "9.0")
    shelf.add("wheel", "1.0")
    (blank_machine / "bin/git").symlink_to(projects.GIT)
    return shelf


@pytest.fixture
def render(cli, shelf, tmp_path):
    def run(*arguments):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        return cli("render", *arguments, "--python", "3.12", "-o", tmp_path / "out")

    return run


@pytest.fixture
def locked(render, tmp_path):
    """The locked files by name."""

    def run(*arguments):
        reply = render(*arguments)
        assert reply.code == 0, reply.err
        return {file.name: file for file in read_lock(tmp_path / "out/envbuild.lock").distributions}

    return run


@pytest.fixture
def private(tmp_path):
    with Index(tmp_path / "private") as index:
        index.add("core", "1.0")
        index.add("utils", "10.0")
        yield index


@pytest.mark.parametrize("way", [FILE, FOLDER, EDITABLE], ids=["file", "folder", "editable"])
def test_workspace_members_come_from_their_folders_at_any_depth(locked, way):
    sources = "[tool.uv.sources]\ncore = { workspace = true }\nutils = { workspace = true }\n"
    write(
        {
            "pyproject.toml": project("app", "core[all]", more=WORKSPACE + sources),
            "packages/a/pyproject.toml": project(
                "core", more="[project.optional-dependencies]\nall = ['core[x]']\nx = ['utils']"
            ),
            "packages/b/pyproject.toml": project("utils"),
        }
    )
    files = locked(*way)
    assert (files["core"].version, files["utils"].version) == ("1.0", "1.0")
    assert files["utils"].recipe.origin == "local"


@WAYS
def test_a_missing_workspace_member_is_refused(render, way):
    sources = "[tool.uv.sources]\ncore = { workspace = true }\n"
    write({"pyproject.toml": project("app", "core", more=WORKSPACE + sources)})
    reply = render(*way)
    assert reply.code == 2
    assert "core must come from the uv workspace" in reply.err


def test_poetrys_folders_and_wheels_are_followed(locked, shelf):
    wheel = shelf.add("utils", "2.0")
    write(
        {
            "pyproject.toml": poetry("app", 'core = { path = "libs/core", develop = true }'),
            "libs/core/pyproject.toml": poetry("core", f'utils = {{ path = "../{wheel.name}" }}'),
        }
    )
    shutil.move(wheel, "libs")
    files = locked(*FOLDER)
    assert (files["core"].version, files["utils"].version) == ("1.0", "2.0")


def test_the_source_whose_marker_holds_is_taken(locked):
    sources = """[tool.uv.sources]
core = [
  { path = "old", marker = "python_version < '3.12'" },
  { path = "new", marker = "python_version >= '3.12'" },
]
utils = { path = "absent", marker = "sys_platform == 'darwin'" }
"""
    write(
        {
            "pyproject.toml": project("app", "core", "utils", more=sources),
            "old/pyproject.toml": project("core"),
            "new/pyproject.toml": project("core").replace("1.0", "2.0"),
        }
    )
    files = locked(*FILE)
    assert (files["core"].version, files["utils"].version) == ("2.0", "9.0")


@WAYS
def test_sources_apply_to_dependencies_read_from_a_file(locked, way):
    write(
        {
            "pyproject.toml": '[project]\nname = "app"\nversion = "1"\ndynamic = ["dependencies"]\n'
            '[tool.setuptools.dynamic]\ndependencies.file = "base.txt"\n'
            '[tool.uv.sources]\ncore = { path = "core" }',
            "base.txt": "core",
            "core/pyproject.toml": project("core"),
        }
    )
    assert locked(*way)["core"].version == "1.0"


def test_a_member_of_a_git_repository_takes_its_sibling_from_there(locked, tmp_path):
    sources = "[tool.uv.sources]\nutils = { workspace = true }\n"
    files = {
        "pyproject.toml": WORKSPACE + sources,
        "packages/core/pyproject.toml": project("core", "utils"),
        "packages/utils/pyproject.toml": project("utils"),
    }
    commit(tmp_path / "repo", files, tag="stable")
    git = f"git = '{(tmp_path / 'repo').as_uri()}', tag = 'stable', subdirectory = 'packages/core'"
    write({"pyproject.toml": poetry("app", f"core = {{ {git} }}")})
    utils = locked(".")["utils"]
    assert (utils.version, utils.recipe.subdirectory) == ("1.0", "packages/utils")


def test_a_download_cannot_name_a_folder_of_this_machine(render, private):
    write({"core/pyproject.toml": project("core")})
    text = poetry("app", f"core = {{ path = '{Path('core').absolute()}' }}")
    write_sdist(private.folder, "app", "1.0", {"pyproject.toml": text})
    reply = render(f"{private.url}/app-1.0.tar.gz")
    assert reply.code == 2
    assert "not a project folder within the same source" in reply.err


def test_an_edit_to_a_path_dependency_gives_a_new_lock(locked, monkeypatch):
    write(
        {
            "app/pyproject.toml": poetry("app", 'core = { path = "../core" }'),
            "core/pyproject.toml": project("core"),
        }
    )
    monkeypatch.chdir("app")
    before = locked(".")["core"]
    Path("../core/core.py").write_text("edited = True")
    assert locked(".")["core"].sha256 != before.sha256


def test_a_member_that_is_also_named_is_locked_once(locked):
    write(
        {
            "pyproject.toml": project("app", "core", more=WORKSPACE),
            "packages/core/pyproject.toml": project("core"),
        }
    )
    assert locked(".", "-e", "packages/core")["core"].recipe.editable


def test_a_build_requirement_with_a_source_is_refused(render):
    more = "[build-system]\nrequires = ['core']\n[tool.uv.sources]\ncore = { path = 'core' }"
    write({"pyproject.toml": project("app", more=more), "core/pyproject.toml": project("core")})
    assert "its build requirement core" in render(".").err


def pinned_with_uv(url):
    more = "[tool.uv.sources]\ncore = { index = 'own' }\n[[tool.uv.index]]\nname = 'own'\n"
    return project("app", "core", "utils", more=f"{more}url = '{url}'\nexplicit = true")


def pinned_with_poetry(url):
    start = poetry("app", "core = { version = '*', source = 'own' }\nutils = '*'")
    return f"{start}[[tool.poetry.source]]\nname = 'own'\nurl = '{url}'\npriority = 'explicit'"


@pytest.mark.parametrize(("pinned", "way"), [(pinned_with_uv, FILE), (pinned_with_poetry, FOLDER)])
def test_a_named_index_serves_its_package_and_no_other(locked, private, pinned, way):
    write({"pyproject.toml": pinned(private.url)})
    files = locked(*way)
    assert (files["core"].version, files["utils"].version) == ("1.0", "9.0")


def test_a_strangers_file_of_the_same_version_is_never_locked(render, shelf, private):
    shelf.add("core", "1.0", tag="cp312-cp312-manylinux2014_x86_64")
    write({"pyproject.toml": pinned_with_uv(private.url)})
    reply = render("-r", "pyproject.toml")
    assert reply.code == 2
    assert "core-1.0-cp312" in reply.err


def test_a_named_index_without_the_package_is_refused(render, private):
    write({"pyproject.toml": pinned_with_uv(f"{private.url}/empty")})
    reply = render(".")
    assert reply.code == 2
    assert f"core must come from {private.url}/empty/core/, which lists no file" in reply.err


def test_a_downloaded_project_gets_its_index_only_from_the_user(render, locked, private):
    write_sdist(private.folder, "app", "1.0", {"pyproject.toml": pinned_with_uv(private.url)})
    archive = f"{private.url}/app-1.0.tar.gz"
    assert f"add --find-links {private.url}/core/" in render(archive).err
    assert locked(archive, "--find-links", f"{private.url}/core/")["core"].version == "1.0"


def test_a_vendors_index_that_is_not_allowed_is_no_reason_to_take_a_namesake(render, locked):
    write({"pyproject.toml": pinned_with_uv("https://wheels.example.nvidia.com")})
    assert "add --override core" in render("-r", "pyproject.toml").err
    assert locked("-r", "pyproject.toml", "--override", "core")["core"].version == "9.0"


@pytest.mark.parametrize(
    ("table", "way"), [("tool.uv.index", FOLDER), ("tool.poetry.source", FILE)]
)
def test_a_projects_index_comes_before_the_default(
    locked, private, tmp_path, monkeypatch, table, way
):
    with Index(tmp_path / "public") as public:
        public.add("core", "9.0")
        for name in ("pip", "setuptools", "wheel"):
            public.add(name, "1.0")
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.delenv("PIP_FIND_LINKS")
        monkeypatch.setenv("PIP_INDEX_URL", public.url)
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", public.url)
        index = f"[[{table}]]\nname = 'own'\nurl = '{private.url}'"
        write({"pyproject.toml": project("app", "core", more=index)})
        assert locked(*way)["core"].version == "1.0"


def test_uvs_constraints_and_overrides_hold(locked, shelf):
    for name in ("core", "utils"):
        shelf.add(name, "2.0")
    settings = (
        "[tool.uv]\nconstraint-dependencies = ['core<3']\noverride-dependencies = ['utils<3']"
    )
    write({"pyproject.toml": project("app", "core", "utils>=9", more=settings)})
    files = locked(*FOLDER)
    assert (files["core"].version, files["utils"].version) == ("2.0", "2.0")


def test_an_extra_that_does_not_exist_is_named(render):
    write({"pyproject.toml": project("app")})
    reply = render(".[trian]")
    assert "app has no extra trian" in reply.out + reply.err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.txt", "--index-url https://a.example/whl/rocm6.2\ntorch"),
        ("p.toml", pinned_with_uv("https://m.example/whl/xpu").replace("core", "torch")),
    ],
    ids=["requirements", "pyproject"],
)
def test_an_index_for_other_gpus_does_not_become_cuda(cli, name, text):
    write({name: text})
    reply = cli("resolve", "-r", name)
    assert reply.code == 2
    assert "NVIDIA GPUs only" in reply.err
