"""A forward-compatibility driver in an image fails the machines that would load it in vain."""

import pytest
from msgspec import structs

from envbuild.compatibility.resolver import IncompatibleError, list_candidates
from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.request import Request
from envbuild.model.target import Target
from envbuild.nvidia.machines import parse_machine
from envbuild.pipeline import Session
from envbuild.verification.audit.cuda_compat import find_compat_series
from envbuild.verification.observations import Observations
from envbuild.workloads.probes import image_driver
from tests.support.gpu import compile_library
from tests.unit.verification.observed import TORCH, Found, Seen

CHECK = "forward compatibility"
FOLDER = "/usr/local/cuda-12.9/compat"
# CUDA 12.6 with the driver of CUDA 12.9, which is branch 575.
WITH_COMPAT = structs.replace(TORCH, cuda_compat="12.9")


def failures(certificate):
    return {check.name: check.cause for check in certificate.checks if check.status == "failed"}


@pytest.mark.parametrize(
    "image",
    [
        lambda: Seen(WITH_COMPAT),
        lambda: Seen().set("driver files", compat=["575.57.08"]),
        lambda: Found().set("driver files", compat=["575.57.08"]),
    ],
    ids=["from the lock", "from the base", "with no lock"],
)
@pytest.mark.parametrize(
    ("gpu", "driver", "fails"),
    [
        ("RTX 4090", "535", True),
        ("RTX 4090", "570.124.06", True),
        ("TITAN RTX", "545", True),
        ("RTX 4090", "575", False),
        ("RTX 4090", "580", False),
        ("A100", "535", False),
        ("A100", "580", False),
    ],
)
def test_a_geforce_fails_only_under_an_older_driver_branch(image, gpu, driver, fails):
    certificate = image().certificate(gpu, driver=driver)
    assert failures(certificate) == ({CHECK: "driver-mismatch"} if fails else {})


def test_the_failure_names_the_error_and_the_driver_that_avoids_it():
    check = Seen(WITH_COMPAT).check(CHECK, "RTX 4090", driver="550")
    assert "error 804" in check.detail
    assert "driver 575 or newer" in check.detail
    assert "cuda-compat" in " ".join(check.advice)


def test_a_geforce_whose_last_driver_is_older_fails_with_no_driver_given():
    seen = Seen(structs.replace(TORCH, cuda_compat="13.2"))
    assert failures(seen.certificate("GTX 1080 Ti", driver=None)) == {CHECK: "driver-mismatch"}


@pytest.mark.parametrize(
    ("gpu", "driver"),
    [
        ("RTX A6000", "535"),
        ("8.6", "535"),
        ("A100", "545"),
        ("RTX 4090", "575.51.03"),
        ("RTX 4090", None),
        (None, None),
    ],
)
def test_a_machine_on_which_it_may_fail_gets_a_warning(gpu, driver):
    seen = Found().set("driver files", compat=["575.57.08"])
    assert seen.check(CHECK, gpu, driver=driver).status == "warning"


def test_a_driver_that_nothing_would_load_fails_no_machine():
    elsewhere = Found().set("driver files", compat_folders={FOLDER: "575.57.08"})
    guarded = Found().set("driver files", compat_by_entrypoint=["575.57.08"])
    for seen in (elsewhere, guarded):
        assert failures(seen.certificate("RTX 4090", driver="550")) == {}
    under_apptainer = Seen(WITH_COMPAT).certificate("RTX 4090", driver="550", uses_toolkit=False)
    assert failures(under_apptainer) == {}


@pytest.mark.parametrize(
    ("gpu", "driver", "error"),
    [("RTX 4090", "550", "804"), ("A100", "580", "803"), ("A100", "535", None)],
)
def test_one_on_the_library_path_is_loaded_over_any_driver(gpu, driver, error):
    seen = Found().set("driver files", compat_folders={FOLDER: "575.57.08"})
    check = seen.check(CHECK, gpu, driver=driver, library_path=f"/lib2:{FOLDER}/")
    assert check.status == ("failed" if error else "passed")
    assert error is None or f"error {error}" in check.detail


def test_one_behind_the_hosts_driver_on_the_library_path_is_not_loaded():
    seen = Found().set("driver files", compat_folders={FOLDER: "575.57.08"})
    path = f"/usr/lib/x86_64-linux-gnu:{FOLDER}"
    assert failures(seen.certificate("A100", driver="580", library_path=path)) == {}


def test_a_lock_with_it_is_refused_for_a_geforce_before_anything_is_built(shelf):
    session = Session(load_shipped_matrix(), shelf.sources())
    session.check_compatible(WITH_COMPAT, Target.parse(["A100"], "535"))
    with pytest.raises(IncompatibleError, match="error 804"):
        session.check_compatible(WITH_COMPAT, Target.parse(["RTX 4090"], "570"))


def test_it_is_left_out_of_an_image_that_must_also_run_on_a_geforce():
    request = Request.parse(["torch==2.8.0"], cuda="12.8", cuda_compat=True)
    server, desktop = (
        parse_machine("A100", "535", load_shipped_matrix()),
        parse_machine("RTX 4090", "570", load_shipped_matrix()),
    )

    def compat_for(*machines):
        return next(
            list_candidates(
                request,
                Target.from_machines(machines, "given"),
                vendor=False,
                matrix=load_shipped_matrix(),
            )
        ).compat

    assert (compat_for(server), compat_for(server, desktop)) == ("12.9", None)


def test_without_the_toolkit_a_driver_in_its_folder_makes_no_newer_cuda_run():
    seen = Observations(Found().set("driver files", compat=["575.57.08"]).results, "")
    assert find_compat_series(seen, load_shipped_matrix(), uses_toolkit=True) == "12.9"
    assert find_compat_series(seen, load_shipped_matrix(), uses_toolkit=False) is None


def test_the_probe_tells_a_compatibility_driver_from_the_hosts(tmp_path, monkeypatch):
    for folder, number in (("compat", "575.57.08"), ("host", "550.54.14")):
        library = compile_library(tmp_path / folder / f"libcuda.so.{number}", "")
        library.with_name("libcuda.so.1").symlink_to(library.name)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}/compat/:{tmp_path}/host")
    assert image_driver.find_driver_files()["compat_folders"] == {f"{tmp_path}/compat": "575.57.08"}


def test_one_that_ldconfig_knows_counts_like_one_in_the_toolkits_folder(tmp_path, monkeypatch):
    library = compile_library(tmp_path / "compat/libcuda.so.575.57.08", "")
    monkeypatch.setattr(image_driver.loader, "find_library", {"libcuda.so.1": str(library)}.get)
    assert "575.57.08" in image_driver.find_driver_files()["compat"]


def test_the_compilers_that_a_driver_opens_and_lacks_are_reported(tmp_path, monkeypatch):
    opened = ["libnvidia-ptxjitcompiler.so.1", "libnvidia-tileiras.so.595.45.04"]
    source = f'const char *ptx = "{opened[0]}", *tile = "{opened[1]}";'
    library = compile_library(tmp_path / "compat/libcuda.so.595.45.04", source)
    library.with_name("libcuda.so.1").symlink_to(library.name)
    library.with_name(opened[0]).touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}/compat")
    lacks = image_driver.find_driver_files()["compat_lacks"]
    assert lacks == opened[1:]
    check = Seen(WITH_COMPAT).set("driver files", compat_lacks=lacks).check("driver's compilers")
    assert check.status == "warning"
    assert "libnvidia-tileiras.so.595.45.04 (for cuTile kernels)" in check.detail
    assert "driver's compilers" not in Seen(WITH_COMPAT).names()
