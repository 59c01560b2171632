"""Files with stray characters, loose spellings or extreme sizes are read, or clearly refused."""

from pathlib import Path

import pytest

from envbuild.matrix.tables import load_shipped_matrix
from envbuild.projects.project_file import read_project
from envbuild.projects.requirements_files import read_requirements_files
from envbuild.util.errors import BadInputError

CONDA = "dependencies:\n- python=3.10\n- numpy>=1.20\n"
PROJECT = '[project]\nrequires-python = "==3.10.*"\ndependencies = ["numpy>=1.20"]\n'


def read(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    if name == "envbuild.toml":
        return read_project(Path(name), load_shipped_matrix())
    return read_requirements_files([Path(name)], matrix=load_shipped_matrix())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("r.txt", "```text\nPython==3.10\nnumpy>=1.20\n```\n"),
        ("r.txt", "python\u3000==3.10\u200e\u2028numpy>=1.20.*"),
        ("r.txt", "python==3.10  # 環境、必須\nnumpy>=1.20".encode("shift_jis")),
        ("r.txt", b"python==3.10\n" + "numpy>=1.20\r\n".encode("utf-16-le")),
        ("e.yml", f"```yaml\n{CONDA}```"),
        ("e.yml", f"---\n{CONDA}---\n"),
        ("e.yml", CONDA.replace("python=3.10", "Python: 3.10")),
        ("p.toml", f"\n```toml\n{PROJECT}```\n"),
        ("p.toml", PROJECT.replace('"==3.10.*"', "3.10")),
        ("p.toml", PROJECT.replace('"==3.10.*"', '"3.10.4"')),
        (
            "p.toml",
            PROJECT.replace("-python", "_python").replace("[p", "[P").replace("de", "De", 1),
        ),
        ("p.toml", '[tool.poetry.dependencies]\npython = 3.10\nnumpy = ">=1.20"'),
    ],
)
def test_it_reads_like_a_clean_file(name, content):
    found = read(name, content)
    if name.endswith(".yml"):
        assert found.conda == read("clean.yml", CONDA).conda != []
    else:
        assert (found.requirements, found.requires_python) == (["numpy>=1.20"], ["==3.10.*"])
    assert found.notes == []


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("e.yml", CONDA + "pip:\n- tqdm", "dependencies section, so these are ignored: pip."),
        ("p.toml", '[project]\ndependancies = ["a"]', "not read: project.dependancies."),
        ("p.toml", '[project.urls]\ndependencies = ["a"]', "not read: project.urls.dependencies."),
        ("p.toml", PROJECT + '[tool.pixi.dependencies]\na = "*"', "read: tool.pixi.dependencies."),
        ("p.toml", '[project]\nname = "a"', "It lists no dependencies."),
    ],
)
def test_requirements_in_the_wrong_place_are_named(name, content, said):
    assert said in " ".join(read(name, content).notes)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("e.yml", CONDA + "Dependencies:\n- tqdm", "given twice, again on line 4"),
        ("e.yml", CONDA + "- pip: [a]\n  pip: [b]", "given twice, again on line 5"),
        ("e.yml", f"{CONDA}---\n{CONDA}", "several YAML documents"),
        ("e.yml", CONDA + "- tqdm\n  scipy", "'tqdm scipy' is not a conda package"),
        ("p.toml", PROJECT.replace("==3.10.*", "py3"), "not a range of Python versions"),
        ("r.txt", "python = 3.10", "as for pip: python==3.10"),
        ("r.txt", "Package Version\n------- -------\nsix     1.16.0", "pip freeze"),
        ("r.txt", lambda: "a" + " " * 10**6 + "b", "limit, 2,000 characters"),
        ("r.txt", lambda: "#\n" * 100_001, "more lines than the limit, 100,000"),
        ("r.txt", lambda: "--pre\n" * 10_001, "more entries than the limit, 10,000"),
        ("e.yml", lambda: "a: " + "[a," * 10**5, "limit is 50 levels"),
        ("e.yml", lambda: "- " * 51 + "a", "limit is 50 levels"),
        ("e.yml", lambda: "- a\n" * 10**5, "values than the limit, 20,000"),
        ("p.toml", lambda: "[" + "a." * 10**5 + "a]", "limit is 50 levels"),
        ("envbuild.toml", lambda: "a = {" + '"a" . ' * 10**5 + "a = 1}", "limit is 50 levels"),
        ("envbuild.toml", lambda: "a = " + "[" * 51 + "]" * 51, "limit is 50 levels"),
    ],
)
def test_what_is_unclear_or_past_a_limit_is_refused(name, content, said):
    with pytest.raises(BadInputError) as caught:
        read(name, content() if callable(content) else content)
    assert caught.value.message.startswith(name)
    assert said in f"{caught.value.message} {caught.value.hint}"
