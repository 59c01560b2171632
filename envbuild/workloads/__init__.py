"""Inspect an image with probes, and test its frameworks with small computations (workloads).

This package runs inside the image, as ``python /opt/envbuild/workloads``. It needs only the image's
Python, which may be 2.7, and imports nothing from the rest of envbuild. A "job" is one probe or one
workload.
"""
