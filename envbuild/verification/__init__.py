"""Verify an image or a Python environment, and record what was observed in a certificate.

Start at ``verify_image``. It finds out what is installed (``inspected_stack``, ``discover``), runs
the probes and workloads of ``envbuild.workloads`` in the image or environment
(``run_verification``), and judges their results (``audit``, ``smoke_results``,
``build_certificate``).
"""
