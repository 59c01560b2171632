import pytest

from envbuild.diagnosis.logs.diagnose_log import diagnose
from envbuild.diagnosis.logs.log_facts import FactCollector
from envbuild.diagnosis.logs.signatures import load_fact_patterns
from envbuild.matrix.tables import load_matrix
from tests.unit.diagnosis.logs.logs import (
    FORMS,
    ONLY_A_WARNING,
    OWN_BUG,
    TOO_NEW_A_GPU,
    WRONG_CUDNN,
)


def collect_facts(text):
    found = FactCollector(load_matrix())
    found.add_text(text)
    return found


def test_every_statement_reads_its_example():
    for row in load_fact_patterns():
        assert collect_facts(row.example[0]).best_value(row.fact) == row.example[1], row.pattern


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        (
            TOO_NEW_A_GPU,
            {
                "framework": "torch",
                "framework_version": "2.6.0+cu124",
                "python": "3.11",
                "cuda": "12.4",
                "driver": "575.57.08",
                "gpu": "NVIDIA GeForce RTX 5080",
                "compute_capability": "12.0",
            },
        ),
        (WRONG_CUDNN, {"framework": "tensorflow", "python": "3.10", "cudnn": "8.1.0"}),
        ("Loaded cuDNN version 90501", {"cudnn": "9.5.1"}),
        (
            "Error using gpuArray, in MATLAB R2021b",
            {"framework": "matlab", "framework_version": "R2021b"},
        ),
        ("My card is a GTX 1060 with little room", {"gpu": "GTX 1060"}),
        ("/a/lib/python3.8/site-packages/b.py, on Python 3.8.10", {"python": "3.8.10"}),
        ("Debian 12.04\nCUDA 11.8", {"cuda": "11.8"}),
        ("No distribution found for mxnet-cu115", {"framework": "mxnet"}),
        # The framework that raised the error, not one that only logged or is only installed.
        (
            "tensorflow/core/util/port.cc\njaxlib.xla_extension.XlaRuntimeError",
            {"framework": "jax"},
        ),
        ("tensorflow 2.15.0\n/site-packages/torch/nn.py", {"framework": "torch"}),
        # None of these is a fact about the stack.
        ("Driver Version: 535.104.05   CUDA Version: 12.2", {"driver": "535.104.05"}),
        ("Driver Version: 460.91.03   CUDA Version: 11.2", {"driver": "460.91.03"}),
        ("Driver Version: 470.86   CUDA Version: 11.4", {"driver": "470.86"}),
        ("libcudart.so.11.0 in /usr/local/cuda-12.1/lib, cuda>=12.8", {}),
        ("The checkpoint was saved with Python 3.7 and was trained using CUDA 10.2.", {}),
        ("This requires CUDA 11.8, needs a Tesla V100, and Python 3.9 or newer.", {}),
        ("No matching distribution found for torch==1.4.0", {"framework": "torch"}),
        ("used to compile PyTorch (11.8) or PyTorch 11.8", {"framework": "torch"}),
        ("(torch) $ /envs/jax/bin/python; pytorch-lightning 2.1.0", {}),
        ("It has CUDA 11.8 or CUDA 12.1, torch or jax", {}),
        ("The minimum required Cuda capability is 3.5.", {}),
        ("|   0  GeForce GTX 108...  Off  | 00000000:04:00.0 Off |", {}),
    ],
)
def test_only_what_is_stated_is_a_fact(text, facts):
    assert collect_facts(text).summarize_facts(None) == facts


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_log_reads_like_the_clean_one(form):
    for log in (TOO_NEW_A_GPU, WRONG_CUDNN, ONLY_A_WARNING, OWN_BUG):
        clean, found = diagnose(log), diagnose(FORMS[form](log))
        assert (found.cause, found.facts, found.command) == (
            clean.cause,
            clean.facts,
            clean.command,
        )


def test_a_console_may_cut_a_number_in_two():
    line = "x" * 9 + " /opt/some/very/long/folder/with/an/environment/inside/it/lib/python3.11/a.py"
    cut = "\n".join(line[start : start + 80] for start in (0, 80)) + "\n"
    assert cut.splitlines()[0].endswith("python3.1")
    assert diagnose(cut * 3).facts == {"python": "3.11"}
