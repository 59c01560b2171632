"""Hold a workload for each GPU package that is not a framework, and for a bare CUDA toolkit.

``workloads.csv`` says which installed distributions each ``NAME_smoke.py`` tests. A module has:

- ``run_workload(device)``, which computes something and compares it with a reference.
- ``compile_for(capability)``, if the package compiles its kernels at run time.
- ``describe()``, if the package can tell without a GPU whether it was built with CUDA.

A module imports its package, and NumPy, only inside these functions.
"""
