import compileall
import json
import os
import shutil
import subprocess
import sys

import pytest

from envbuild import workloads


class Site:
    """A folder of installed packages, and a copy of the workloads that sees no other."""

    def __init__(self, root, original):
        self.folder, self.workloads = root / "site", root / "workloads"
        self.folder.mkdir()
        shutil.copytree(original, self.workloads)

    def install(self, name, version, files):
        info = self.folder / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        for path, content in files.items():
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).write_bytes(content)
        (info / "RECORD").write_text("".join(f"{p},,{len(c)}\n" for p, c in files.items()))

    def install_conda(self, name, files):
        """Into the prefix ``kit``. A file's content is bytes, or the name that it links to."""
        prefix, paths = self.folder.parent / "kit", []
        for folder in ("conda-meta", "lib"):
            (prefix / folder).mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            is_link = isinstance(content, str)
            (prefix / path).symlink_to(content) if is_link else (prefix / path).write_bytes(content)
            kind = "softlink" if is_link else "hardlink"
            paths.append({"_path": path, "path_type": kind, "size_in_bytes": len(content)})
        record = {"name": name, "sha256": "abc", "files": [*files], "paths_data": {"paths": paths}}
        (prefix / "conda-meta" / f"{name}.json").write_text(json.dumps(record))
        return prefix

    def add_framework(self, *, module="", work="return {'summary': 'on the ' + device}", **facts):
        """Add the framework ``toy`` as any other is added: with one file of workloads."""
        self.install("toy", "1.0", {"toy/__init__.py": module.encode()})
        (self.workloads / "frameworks/toy_smoke.py").write_text(
            "import os\n"
            f"def describe():\n    import toy\n    return dict({facts}, version='1.0')\n"
            f"def first(device):\n    {work}\n"
            "def second(device):\n    return {}\n"
            "def slow(device):\n    return {}\n"
            "PRELOAD, QUICK, FULL = ('toy',), [first, second], [first, second, slow]\n"
        )

    def run(self, *arguments, python=sys.executable, **env):
        env = {"PYTHONPATH": str(self.folder), **{k: os.fspath(v) for k, v in env.items()}}
        command = [python, "-S", self.workloads, *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    def answers(self, plan, *arguments, **env):
        """Run a plan, and return the last line that each job printed, by job name."""
        plan = json.dumps({"frameworks": {}, **plan})
        done = self.run(f"--plan={plan}", "--device=cpu", *arguments, **env)
        return {line["name"]: line for line in map(json.loads, done.stdout.splitlines())}


@pytest.fixture(scope="session")
def compiled_workloads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled") / "workloads"
    shutil.copytree(workloads.__path__[0], folder, ignore=shutil.ignore_patterns("__pycache__"))
    compileall.compile_dir(folder, quiet=1)
    return folder


@pytest.fixture
def site(tmp_path, compiled_workloads):
    return Site(tmp_path, compiled_workloads)
