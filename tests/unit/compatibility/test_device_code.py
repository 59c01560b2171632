"""The judge of a package's binaries, on the shapes that real wheels have."""

import pytest

from envbuild.compatibility.device_code import judge_package
from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.gpu_binary import GpuBinary
from envbuild.model.target import Target
from envbuild.workloads.probes.fatbin_reader import Entry, TargetTally


def binary(path, files, size=100, ptx="8.7", **more):
    """``files`` gives the number of source files for each list, in which c80 is compute_80."""
    tally = TargetTally()
    for names, count in files.items():
        entries = []
        for name in names.split():
            if name.startswith("c"):
                version = tuple(map(int, ptx.split(".")))
                entries.append(Entry(0, f"compute_{name[1:]}", version, None, False))
            else:
                entries.append(Entry(0, f"sm_{name}", None, None, False))
        for _ in range(count):
            tally.add_fat_binary(entries)
    fields = tally.summarize() | {"runtime": "12.0"} | more
    fields |= {"targets": tuple(fields["targets"]), "kernels": tuple(fields["kernels"])}
    return GpuBinary(path.rpartition("/")[2], path, size=size, **fields)


# The names of the real packages are not used, so that only the binaries decide.
PACKAGES = {
    "stray kernels": [  # vLLM 0.9.1
        binary(
            "_C.so",
            {"70 75 80 89 90 100": 31, "c90 80 87 90": 16, "90a": 16, "100a": 9, "c52 52": 1},
            287,
        ),
        binary("fa3.so", {"80 90a": 8}, 445),
        binary("flashmla.so", {"90a": 2}, 1),
    ],
    "attention as PTX": [  # vLLM 0.11.2
        binary("_C.so", {"70 75 80 89 90 100 120": 30}, 359),
        binary("_fa3_C.so", {"80 90a": 8}, 268),
        binary("_fa2_C.so", {"c80 80": 8}, 186),
    ],
    "small part as PTX": [binary("a.so", {"80 90": 9}), binary("b.so", {"c80 80": 1}, 2)],
    "CUDA 10": [  # faiss-gpu 1.7.2
        binary("faiss.so", {"c75 35 50 60 70 75": 49}, ptx="6.3", runtime=None, compiler="10.0")
    ],
    "no PTX": [binary("turbomind.so", {"70 75 80 86 89 90a": 40})],  # lmdeploy 0.9.2
    "one per CUDA": [  # bitsandbytes
        binary("libx_cuda118.so", {"c90 60 70 80 90": 6}, ptx="7.8", runtime="11.0"),
        binary("libx_cuda128.so", {"c120 70 80 90 120": 6}),
        binary("libx_cuda130.so", {"c120 75 80 90 120": 6}, ptx="9.0", runtime="13.0", zstd=True),
    ],
    "one per GPU": [binary("sm80/ops.so", {"c80 80": 5}), binary("sm90/ops.so", {"90a": 5})],
    "a file per GPU": [binary("a.so", {"70": 9, "75": 1, "80": 9, "90": 9})],
    "mostly for new GPUs": [binary("a.so", {"70 75 80 90": 10, "80 90": 40, "90a": 200})],
    "a large fast path": [binary("a.so", {"c75 75 80": 4}, 1), binary("hopper.so", {"90a": 9})],
    "a small helper": [binary("main.so", {"70 80 90": 9}), binary("aid.so", {"c70 70": 1}, 1)],
    "CUDA 13, static": [binary("a.so", {"75 80 90": 4}, runtime=None, compiler="13.0")],
    "CUDA 13 and a helper": [
        binary("a.so", {"75 80": 4}, runtime="13.0"),
        binary("b.so", {"70 80": 1}, 1),
    ],
    "only NVIDIA's": [binary("libcupti.so.13", {"80 90": 4}, runtime="13.0")],
    "zstd": [binary("a.so", {"75 80 90": 4}, zstd=True)],
}


def judge(package, gpu, driver=None, cuda=None, name="demo"):
    (machine,) = Target.parse([gpu], driver).machines
    return judge_package(name, "1.0", PACKAGES[package], machine, cuda, load_shipped_matrix())


@pytest.mark.parametrize(
    ("package", "gpu", "driver", "cause"),
    [
        ("stray kernels", "GTX 1080 Ti", None, "arch-unsupported"),
        ("stray kernels", "GTX 980", None, "arch-unsupported"),
        ("stray kernels", "RTX 5090", None, "arch-unsupported"),
        ("stray kernels", "V100", "535", None),
        ("stray kernels", "H100", "535", None),
        ("attention as PTX", "H100", "550.144.03", "ptx-too-new"),
        ("attention as PTX", "H100", "570", None),
        ("attention as PTX", "L4", "550", None),
        ("attention as PTX", "T4", "550", None),
        ("attention as PTX", "RTX 5090", None, None),
        ("small part as PTX", "H100", "550", None),
        ("CUDA 10", "A100", None, "arch-unsupported"),
        ("CUDA 10", "V100", None, None),
        ("no PTX", "RTX 5090", None, "arch-unsupported"),
        ("no PTX", "H100", None, None),
        ("one per CUDA", "P100", "470", None),
        ("one per GPU", "H100", "535", None),
        ("one per GPU", "T4", None, "arch-unsupported"),
        ("a file per GPU", "T4", None, None),
        ("mostly for new GPUs", "V100", None, None),
        ("a large fast path", "A100", None, None),
        ("a large fast path", "RTX 5090", None, None),
        ("a small helper", "RTX 5090", None, "arch-unsupported"),
        ("CUDA 13, static", "A100", "570", "driver-too-old"),
        ("CUDA 13, static", "A100", "580", None),
        ("CUDA 13 and a helper", "A100", "570", "driver-too-old"),
        ("only NVIDIA's", "T4", "570", None),
        ("zstd", "A100", "535", "driver-too-old"),
        ("zstd", "A100", "550", None),
    ],
)
def test_verdicts(package, gpu, driver, cause):
    causes = [problem.cause for problem in judge(package, gpu, driver).problems]
    assert causes == ([cause] if cause else [])


def test_a_refusal_speaks_of_the_general_code():
    (problem,) = judge("stray kernels", "GTX 1080 Ti").problems
    assert problem.message.startswith("demo 1.0: _C.so has no kernels for the GeForce GTX 1080 Ti")
    assert problem.message.endswith("it starts at sm_70.")


def test_a_part_that_does_not_run_is_named_but_another_build_is_not():
    assert judge("stray kernels", "T4").warnings[0].endswith("not fa3.so, flashmla.so.")
    assert judge("one per CUDA", "V100", "535").warnings == ()


def test_of_several_builds_the_one_for_the_images_cuda_decides():
    assert judge("one per CUDA", "P100", cuda="11.8").problems == ()
    assert judge("one per CUDA", "P100", cuda="12.8").problems[0].cause == "arch-unsupported"


def test_a_wheel_may_need_a_newer_driver_than_its_framework():
    assert judge("CUDA 13, static", "A100", "570", "12.8").problems[0].cause == "driver-too-old"


def test_kernels_that_the_matrix_calls_optional_only_warn():
    verdict = judge("no PTX", "P100", name="torchao")
    assert (verdict.problems, len(verdict.warnings)) == ((), 1)
