import re

import pytest

from envbuild.diagnosis.logs import signatures
from envbuild.diagnosis.logs.diagnose_log import diagnose, find_definite_cause
from envbuild.diagnosis.logs.ranking import choose_cause
from envbuild.diagnosis.logs.scan import scan_log
from envbuild.diagnosis.logs.terms import parse_rule
from envbuild.matrix.causes import Cause
from envbuild.matrix.data_files import read_toml
from envbuild.matrix.tables import load_matrix
from envbuild.util.errors import BadInputError
from tests.unit.diagnosis.logs.logs import FORMS, ONLY_A_WARNING, OWN_BUG

NO_CUDART = (
    "Could not load dynamic library 'libcudart.so.11.0'; dlerror: libcudart.so.11.0: "
    "cannot open shared object file: No such file or directory\n"
)
NO_TENSORRT = NO_CUDART.replace("libcudart.so.11.0", "libnvinfer.so.7")
NO_LIBCUDA = NO_CUDART.replace("libcudart.so.11.0", "libcuda.so.1")
OWN_FRAME = 'Traceback (most recent call last):\n  File "fit.py", line 3, in <module>\n'
LISTING = """\
File /env/lib/python3.10/site-packages/torch/cuda/__init__.py:247, in _lazy_init()
    234     raise RuntimeError(
    235         "Cannot re-initialize CUDA in forked subprocess. To use CUDA with "
    236         "multiprocessing, you must use the 'spawn' start method")
    238     raise AssertionError("Torch not compiled with CUDA enabled")
--> 247 torch._C._cuda_init()
"""


def test_every_phrase_gives_its_own_cause():
    """None is unmatchable, or lost to another signature."""
    lost = []
    for row in signatures.load_signatures():
        for phrase in row.phrases if row.rank not in ("clue", "remark", "failure") else ():
            words = (word.split("|")[-1] for word in phrase.split())
            text = " ".join(words).replace("*", "x.1").replace("...", "and so on")
            text = f"{OWN_FRAME}{text}: x" if row.own_frame else text
            if choose_cause(scan_log([text])).cause is not row.cause:
                lost.append(phrase)
    assert lost == []


def test_the_files_agree_with_each_other_and_with_the_matrix():
    rows = signatures.load_signatures()
    assert set(signatures.load_advice()) == {row.cause for row in rows} == set(Cause)
    assert {row.framework for row in rows} - {None} <= set(load_matrix().frameworks)
    for row in rows:
        assert set(row.packages) <= load_matrix().frameworks[row.framework or "torch"].companions
        assert len(row.source) > 5
        # A phrase with no whole word would be searched for in every chunk of a long log.
        assert all(phrase.words for phrase in row.expanded_phrases), row.means
    used = {name for row in rows for rule in row.together for name, _ in parse_rule(rule)}
    assert used == set(signatures.load_terms())


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ('cause = "gremlins"', "gremlins"),
        ('cause = "none"\nrnak = "root"', "rnak"),
        ('cause = "none"\ncandidates = ["toolchain"]', "the check that separates"),
        ('cause = "none"\ntogether = ["driver + haunted"]', "lacks haunted"),
    ],
)
def test_a_signature_that_breaks_the_schema_is_named(tmp_path, entry, complaint):
    (path := tmp_path / "new.toml").write_text(
        f'{entry}\nmeans = ""\nphrases = ["a"]\nsource = "b"'
    )
    with pytest.raises(BadInputError, match=rf"new\.toml.*{complaint}"):
        read_toml(path, signatures.Signature)


@pytest.mark.parametrize("pattern", ["a+", r"(\w*)b", "a{2,}"])
def test_a_pattern_must_be_bounded(pattern):
    with pytest.raises(ValueError, match="no upper bound"):
        signatures.FactPattern("python", pattern, ("", ""))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        # The root cause wins over what followed from it, wherever it stands.
        (
            "cuInit: CUDA_ERROR_NO_DEVICE\nkernel version 1 does not match DSO version 2",
            "driver-mismatch",
        ),
        ("ncclSystemError\nError while creating shared memory segment", "shared-memory"),
        (
            "nvidia-container-cli: initialization error: nvml error: driver not loaded",
            "driver-unavailable",
        ),
        (
            "CUBLAS_STATUS_NOT_INITIALIZED\nAssertion `t >= 0 && t < n_classes` failed",
            "not-environment",
        ),
        (
            "Error building extension\nundefined symbol: __nvJitLinkAddData_12_1",
            "library-conflict",
        ),
        ("undefined symbol: _ZN3c104cuda9SetDeviceEi", "extension-abi"),
        ("an illegal memory access was encountered\nCUDA out of memory", "illegal-memory-access"),
        ("CUDA out of memory\nan illegal memory access was encountered", "out-of-memory"),
        # A warning counts only where nothing more definite failed.
        (NO_CUDART, "library-missing"),
        (NO_CUDART + "Failed to get convolution algorithm", "library-missing"),
        (
            NO_CUDART + "ValueError: Shapes (None, 1) and (None, 9) are incompatible",
            "not-environment",
        ),
        (NO_CUDART + OWN_BUG, "not-environment"),
        (NO_CUDART + OWN_FRAME + "IndexError: list index out of range", "library-missing"),
        # The loader's error within a warning is part of that warning.
        (NO_LIBCUDA, "driver-unavailable"),
        (NO_LIBCUDA + OWN_BUG, "not-environment"),
        (NO_LIBCUDA + "AttributeError: module 'keras' has no attribute 'Input'", "unknown"),
        (
            NO_LIBCUDA + OWN_BUG + "ImportError: libcuda.so.1: cannot open shared object file",
            "driver-unavailable",
        ),
        # What is harmless is no cause, and does not make an unknown failure harmless.
        (NO_TENSORRT, "none"),
        (ONLY_A_WARNING, "none"),
        (ONLY_A_WARNING * 50 + "Out of memory while trying to allocate", "out-of-memory"),
        (NO_TENSORRT + "Segmentation fault", "unknown"),
        ("RuntimeWarning: numpy.dtype size changed, may indicate x. Expected 96, got 88", "none"),
        ("Epoch 1: loss 0.3", "unknown"),
        # Code that a traceback lists was not necessarily run.
        (LISTING + "RuntimeError: Found no NVIDIA driver on your system", "driver-unavailable"),
        ('    if "out of memory" in str(error):', "unknown"),
        # Only an error from the user's own file, and not about the stack, is theirs.
        (OWN_BUG, "not-environment"),
        (OWN_BUG.replace("/home/ann", "/env/lib/python3.9/site-packages/a"), "unknown"),
        (OWN_FRAME + "ValueError: this needs a GPU", "driver-unavailable"),
        (OWN_FRAME + "AttributeError: module 'tensorflow' has no attribute 'Session'", "unknown"),
        # A framework's own library that is missing or broken is told from an extension that is.
        ("libc10_cuda.so: cannot open shared object file", "extension-abi"),
        ("torch/lib/libtorch_python.so: undefined symbol: _ZN3c104implE", "library-conflict"),
        ("ops/_ext.so: undefined symbol: _ZN3c104implE", "extension-abi"),
        # Wordings that no table has.
        ("ValueError: Expected a mask of 2 dimensions but got 3", "not-environment"),
        ("a.py:3: UserWarning: the seed is odd", "none"),
        ("a.py:3: UserWarning: the seed is odd\nFATAL: giving up", "unknown"),
        ("This sampler requires a GPU of compute capability 8.0", "arch-unsupported"),
        ("CUDNN_STATUS_EXECUTION_FAILED", "unknown"),
        # Codes by number, whole.
        ("cudaMalloc() failed with error #2", "out-of-memory"),
        ("cudaGetDeviceCount returned 35", "driver-too-old"),
        ("CUDA failure 222", "ptx-too-new"),
        ("CUDA error 2220", "unknown"),
        ("OSError: [WinError 1455] 页面文件太小", "out-of-memory"),
        ("out of resource: shared memory, Required: 131072", "unknown"),
        ("CUDA error: no kernel im\nage is available", "arch-unsupported"),
    ],
)
def test_the_cause(text, cause):
    assert choose_cause(scan_log([text])).cause == cause


IN_A_PACKAGE = OWN_FRAME + '  File "/env/lib/python3.9/site-packages/a/b.py", line 8, in load\n'
NO_DRIVER = "cuda/__init__.py:52: UserWarning: CUDA initialization: Found no NVIDIA driver\n"
NO_HANDLE = (
    "Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR\nMemory usage: {} bytes free"
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        # An exception with no sign of the stack is the program's, whatever was warned of before.
        (NO_CUDART + IN_A_PACKAGE + "ValueError: Unknown optimizer: adma", "not-environment"),
        (NO_DRIVER + IN_A_PACKAGE + "KeyError: 'val_score'", "not-environment"),
        (IN_A_PACKAGE + "RuntimeError: a GPU tensor needs 4 dimensions", "not-environment"),
        ("Error using stack_frames (line 4)\nThe frames must be square.", "not-environment"),
        (IN_A_PACKAGE + "RuntimeError: the cuDNN plan was refused", "unknown"),
        (
            NO_DRIVER + "RuntimeError: Found no NVIDIA driver\nKeyError: 'gpu0'",
            "driver-unavailable",
        ),
        # An error in a program's own words.
        ("render: your graphics driver is out of date", "driver-too-old"),
        ("render: could not find any CUDA-enabled GPU", "driver-unavailable"),
        ("render: sm_35 is not supported", "arch-unsupported"),
        ("render: the cuDNN version here does not match ours", "cudnn-mismatch"),
        ("render: this binary was built without CUDA", "cpu-only-build"),
        ("render: unable to open cublas64_12.dll", "library-missing"),
        ("render: multiple copies of libcudart", "library-conflict"),
        ("render: compiled against torch 2.1, but this is 2.4", "extension-abi"),
        ("blur.cu(31): error: no such overload", "toolchain"),
        ("OCI runtime error: hook /usr/bin/nvidia-cdi-hook gave 1", "container-no-gpu"),
        ("render: not enough video memory", "out-of-memory"),
        ("Bus error (core dumped)", "shared-memory"),
        # A warning that complains of the stack is a likely cause. Any other is no failure.
        ("WARNING: your graphics driver is out of date", "driver-too-old"),
        ("W0301 10:00:00.1 12 tune.cc:9] failed to pick a tile size", "none"),
        ("WARNING: the seed is odd\nERROR: giving up", "unknown"),
        ("WARNING: the seed is odd\nrender.SceneError: no camera", "not-environment"),
        # What else the text says tells an error's meanings apart.
        (NO_HANDLE.format(9_000_000_000), "cudnn-mismatch"),
        (NO_HANDLE.format(9_000_000), "out-of-memory"),
        ("torch 2.3.0+cpu\nRuntimeError: CUDA is not available", "cpu-only-build"),
        (NO_CUDART + "failed call to cuInit: UNKNOWN ERROR (303)", "driver-unavailable"),
        (
            "libcuda reported version is: 535.54.3\nkernel reported version is: 535.5.1",
            "driver-mismatch",
        ),
        ("libcuda reported version is: 535.54.3\nkernel reported version is: 535.54.3", "unknown"),
        ("site-packages/torch/_C.so: undefined symbol: _ZN5torch3fooEv", "library-conflict"),
        ("Check failed: error == cudaSuccess (77 vs. 0)", "illegal-memory-access"),
        ("docker run ours\nlibcuda.so.1: cannot open shared object file", "container-no-gpu"),
        ("libcuda.so.1: cannot open shared object file", "driver-unavailable"),
        ("CUDA error: initialization error", "driver-unavailable"),
        ("In DataLoader worker process 2: CUDA error: initialization error", "not-environment"),
        ("ModuleNotFoundError: No module named 'torch'\n[end of output]", "toolchain"),
        ("ModuleNotFoundError: No module named 'torch'", "unknown"),
        ("CudaAPIError: [35]", "driver-too-old"),
        ("The blur is all NaN on the GPU, and right on the CPU.", "wrong-result"),
        # A subject and a complaint count in either order, but only within one message.
        ("render: too old, this NVIDIA driver", "driver-too-old"),
        ("render: the scene is too old\nDriver Version: 550.54", "unknown"),
        ("render: /data/driver/scene.bin is too old", "unknown"),
        ("render: the kernel's shared memory is too small", "unknown"),
        ("render.DriverOutdatedError: giving up", "driver-too-old"),
        ("render: we couldn't locate nvcc", "toolchain"),
        # With only a subject, a failure has its likeliest cause.
        ("render: cuFFT could not start", "out-of-memory"),
        ("render: the GPU is inaccessible", "driver-unavailable"),
        ("job.sh: line 9: 4711 Killed python render.py", "out-of-memory"),
        # An error that advice only speaks of did not happen.
        ("If you get CUDA out of memory, halve the batch.\nKeyError: 'val'", "not-environment"),
    ],
)
def test_what_no_phrase_holds(text, cause):
    forms = (text, FORMS["wrapped narrowly"](text), FORMS["quoted and collapsed"](text))
    assert {diagnose(form).cause for form in forms} == {cause}


def test_a_guess_is_never_confident_and_never_reaches_a_certificate():
    weak = (*signatures.GUESS_RANKS, "noise")
    assert all(row.candidates for row in signatures.load_signatures() if row.rank in weak)
    assert find_definite_cause("render: your graphics driver is out of date") is None


def test_an_unknown_error_after_known_noise_leaves_a_doubt():
    assert diagnose(NO_TENSORRT).candidates == ()
    assert diagnose(NO_TENSORRT + "ERROR: giving up").candidates == ("none", "unknown")


def test_where_the_text_cannot_decide_the_candidates_come_with_their_check():
    found = diagnose("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")
    assert found.candidates[:2] == ("out-of-memory", "cudnn-mismatch")
    assert "nvidia-smi" in found.fix[0]


def test_a_warning_beside_an_unknown_error_is_only_a_candidate():
    assert choose_cause(scan_log([NO_CUDART])).candidates == ()
    assert choose_cause(scan_log([NO_CUDART + "FATAL ERROR: no"])).candidates == (
        "library-missing",
        "unknown",
    )
    assert (
        choose_cause(scan_log([NO_CUDART + "ImportError: No module named cv2"])).cause == "unknown"
    )


def test_the_matrix_settles_what_the_text_cannot():
    text = "torch 1.7.1+cu101 on a GeForce RTX 3090\ncuDNN error: CUDNN_STATUS_EXECUTION_FAILED"
    found = diagnose(text)
    assert (found.cause, found.candidates) == ("arch-unsupported", ())
    assert re.search("torch 1.7.1.*RTX 3090", found.notes[0])
    assert diagnose(text.replace("RTX 3090", "GTX 1080")).cause == "unknown"


def test_the_program_is_not_blamed_without_naming_the_warning_before_it():
    found = choose_cause(scan_log([NO_CUDART + "KeyError: 'val'"]))
    assert found.candidates[:2] == ("not-environment", "library-missing")


def test_a_name_that_numpy_removed_is_not_blamed_on_a_build():
    found = diagnose("AttributeError: module 'numpy' has no attribute 'float'")
    assert (found.cause, found.command) == ("numpy-abi", None)
    assert found.summary.startswith("The code uses a name")
    assert "built" not in " ".join((found.summary, *found.fix))


@pytest.mark.parametrize("library", ["libGL.so.1", "libxcb.so.1", "libgthread-2.0.so.0", "libq.so"])
def test_a_desktop_library_comes_with_the_debian_packages_that_hold_it(library):
    found = diagnose(f"ImportError: {library}: cannot open shared object file: No such file")
    assert found.cause == "library-missing"
    assert ("--apt libgl1 --apt libglib2.0-0" in found.fix[0]) == (library != "libq.so")
