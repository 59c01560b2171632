"""A local package that requires other hardware is refused as a direct request is."""

from pathlib import Path

import pytest

from envbuild.util.errors import BadInputError
from tests.support.projects import package, write_folder


def test_only_the_requirements_that_apply_are_refused(shelf):
    shelf.add("wheel", "1.0")
    extras = {"cluster": ["JAX[rocm]"]}
    needs = ["jax-metal; sys_platform == 'darwin'"]
    write_folder(Path("app"), package("app", install_requires=needs, extras_require=extras))
    assert shelf.lock("./app").requested == ("app",)
    with pytest.raises(BadInputError, match=r"jax\[rocm\] is for AMD GPUs"):
        shelf.lock("./app[cluster]")
