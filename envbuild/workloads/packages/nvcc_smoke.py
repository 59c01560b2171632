"""Build a CUDA program with nvcc, and run it. Without a GPU, it can only be built."""

import os
import re
import subprocess

from .. import cuda
from ..probes import binaries
from . import cuda_kernel
from .shared_steps import scratch_folder, sm_name

MYPY = False
if MYPY:
    from typing import Any, Dict


_MAIN = """
#include <cstdio>
int main() {
    float *on_gpu, values[%(threads)d];
    cudaMalloc(&on_gpu, sizeof values);
    roots<<<1, %(threads)d>>>(on_gpu);
    cudaMemcpy(values, on_gpu, sizeof values, cudaMemcpyDeviceToHost);
    cudaError_t error = cudaGetLastError();
    if (error != cudaSuccess) {
        printf("CUDA error: %%s", cudaGetErrorString(error));
        return 1;
    }
    for (int i = 0; i < %(threads)d; i++) printf("%%.8g ", values[i]);
}
"""


def find_release():
    # type: () -> Any
    """Return the CUDA series of the nvcc on PATH, such as "12.6", or None if there is none."""
    try:
        match = re.search(r"release (\d+\.\d+)", _run(["nvcc", "--version"]))
    except (EnvironmentError, RuntimeError):
        return None
    return match.group(1) if match else None


def compile_for(capability):
    # type: (str) -> Dict[str, Any]
    """Compile and link the program for a compute capability, such as "7.5"."""
    architecture = sm_name(capability)
    with scratch_folder() as folder:
        program = binaries.read_binary(_build_program(capability, folder))
    if architecture not in program.get("targets", ()):
        raise RuntimeError("the program that nvcc built has no code for " + architecture)
    return {"summary": "nvcc compiled and linked a program for " + architecture}


def run_workload(device):
    # type: (str) -> Dict[str, Any]
    """Check the program's output."""
    with scratch_folder() as folder:
        output = _run([_build_program(cuda.query_current_gpu()["capability"], folder)])
    values = [float(word) for word in output.split()]
    return cuda_kernel.check_output(values, device, "a program from nvcc")


def _build_program(capability, folder):
    # type: (str, str) -> str
    program = os.path.join(folder, "smoke")
    with open(program + ".cu", "w") as file:
        file.write(cuda_kernel.SOURCE + _MAIN % {"threads": cuda_kernel.THREADS})
    _run(["nvcc", "-arch=" + sm_name(capability), "-o", program, program + ".cu"])
    return program


def _run(command):
    # type: (Any) -> str
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = process.communicate()[0].decode("utf-8", "replace")
    if process.returncode != 0:
        raise RuntimeError("%s failed: %s" % (os.path.basename(command[0]), output))
    return output
