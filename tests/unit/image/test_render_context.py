import re

import pytest
from msgspec import structs

from envbuild.image.context_folder import write_context
from envbuild.image.render_context import render
from envbuild.model.lock import LockedFile
from envbuild.util.errors import BadInputError

EXTRA = LockedFile("six", "1.17.0", "six-1.17.0-py3-none-any.whl", "a" * 64, 1, "packages")


def dockerfile(lock):
    return render(lock).files["Dockerfile"].decode()


def test_every_locked_file_is_installed_once_by_its_hash(sample_lock):
    files = render(sample_lock).files
    listed = b"".join(content for name, content in files.items() if name.startswith("layers/"))
    locked = [item.sha256 for item in (*sample_lock.wheels, *sample_lock.conda)]
    assert sorted(re.findall(r"[0-9a-f]{64}", listed.decode())) == sorted(locked)


def test_layers_run_from_the_most_shared_to_the_least(sample_lock):
    lock = structs.replace(sample_lock, wheels=(*sample_lock.wheels, EXTRA))
    assert re.findall(r"^COPY layers/(\w+)", dockerfile(lock), re.M) == [
        *("cuda", "collectives", "python", "framework", "dependencies", "packages")
    ]


def test_one_more_package_changes_no_earlier_step(sample_lock):
    before = render(sample_lock)
    after = render(structs.replace(sample_lock, wheels=(*sample_lock.wheels, EXTRA)))
    changed = {name for name, content in after.files.items() if before.files.get(name) != content}
    assert changed == {"Dockerfile", "envbuild.lock", "layers/packages/requirements.txt"}
    shared = before.files["Dockerfile"].partition(b"# The lock and the smoke")[0]
    assert after.files["Dockerfile"].startswith(shared)


def test_the_dockerfile_needs_no_registry_but_the_bases(sample_lock):
    text = dockerfile(sample_lock)
    assert "syntax=" not in text
    assert "://" not in text


def test_the_runtime_lets_through_every_driver_of_the_cuda_major(sample_lock):
    assert sample_lock.stack.cuda == "13.2"
    assert 'NVIDIA_REQUIRE_CUDA="cuda>=13.0"' in dockerfile(sample_lock)


@pytest.mark.parametrize("change", [{"apt_requested": ("git\nRUN id",)}, {"base": "x AS y"}])
def test_a_lock_made_in_code_cannot_add_to_the_dockerfile_either(sample_lock, change):
    with pytest.raises(ValueError, match="cannot go into a Dockerfile"):
        render(structs.replace(sample_lock, **change))


def test_writing_again_removes_stale_slices_and_keeps_the_users_files(sample_lock, tmp_path):
    write_context(render(structs.replace(sample_lock, wheels=(EXTRA,))), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    written = write_context(render(sample_lock), tmp_path)
    there = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()]
    assert sorted(there) == sorted([*written, "notes.txt"])


def test_a_dockerfile_of_the_users_own_is_never_overwritten(sample_lock, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM mine")
    with pytest.raises(BadInputError, match="did not write it"):
        write_context(render(sample_lock), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["FROM mine"]
