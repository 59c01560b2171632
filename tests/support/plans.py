"""A project of small real images, whose check calls a server that can make it wait."""

import json
import os
import time
from dataclasses import replace

from tests.support import gpu

# Version 2.0 fails while the project has a file called strict.
_CHECK = """
import http.client, os, sys, {module} as package
server = http.client.HTTPConnection("127.0.0.1", {port})
server.request("GET", "/checked/" + package.__version__)
server.getresponse()
if package.__version__ == "2.0" and os.path.exists("strict"):
    sys.exit("2.0 is <not> good enough")
open("left-by-a-check-" + package.__version__, "a").write("x")
"""


class Project:
    def __init__(self, user, folder, server, package, versions, targets=("T4", "H100")):
        self.user, self.folder, self.server = replace(user, folder=folder), folder, server
        self.package = package
        self.flags = ("--find-links", server.folder / package)
        for version in versions:
            server.add(package, version)
        check = _CHECK.format(module=package.replace("-", "_"), port=server.server_port)
        (folder / "check.py").write_text(check)
        self.write(versions, targets)

    def write(self, versions, targets, check='run = "python check.py"\nnetwork = true'):
        lines = ['python = "3.12"', "[matrix]", f"{self.package} = {json.dumps(versions)}"]
        lines += [f'[[targets]]\ngpu = "{name}"' for name in targets]
        lines += ["[[checks]]", 'name = "own test"', check]
        (self.folder / "envbuild.toml").write_text("\n".join(lines))

    def certify(self, *flags, code=0):
        """Run certify, and return the cells by their ids without the package's name."""
        return self.by_id(self.user.json("certify", *self.flags, *flags, code=code)["cells"])

    def by_id(self, cells):
        return {cell["id"].removeprefix(self.package): cell for cell in cells}

    def start(self, *flags):
        return self.user.start("certify", *self.flags, *flags)

    def results(self, folder="envbuild-results"):
        return self.by_id(self.user.json("report", folder)["cells"])

    def checked(self):
        """Return the versions whose check has started since the last call."""
        paths, self.server.requests[:] = list(self.server.requests), []
        return [path.removeprefix("/checked/") for path in paths]

    def hold(self, pattern):
        self.server.held.clear()
        self.server.released.clear()
        self.server.holding = pattern

    def release(self):
        self.server.holding = None
        self.server.released.set()


def statuses(cells):
    return {name: cell["status"] for name, cell in cells.items()}


def eventually(condition, *processes, seconds=600):
    """Wait until the condition is true, and fail if one of the processes ends first."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        for process in processes:
            assert process.poll() is None, process.stdout and process.stdout.read()
        time.sleep(0.05)
    return found


def with_gpus(user, folder):
    """Return the user on a fake machine with a T4, an L4 and an A100, also in child processes."""
    root = gpu.fake_machine(folder)
    (root / "sitecustomize.py").write_text(
        f"from envbuild.nvidia.host import kernel_module\nkernel_module.ROOT /= {str(root)!r}\n"
    )
    path = f"{root}/usr/bin{os.pathsep}{user.env['PATH']}"
    return user.with_env(PYTHONPATH=str(root), PATH=path)
