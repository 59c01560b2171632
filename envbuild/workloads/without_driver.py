"""Run a job that may need libcuda on a machine that has no NVIDIA driver."""

import functools
import re

from .isolation import run_with_output
from .probes import driver_stub, package_files

MYPY = False
if MYPY:
    from typing import Any, Dict

    from .isolation import Job, Result

# These failures have nothing to do with the stub, whose functions all return an error.
_FAULT_OF_IMAGE = re.compile(r"undefined symbol|cannot open shared object|^WrongResult")


def run_with_stub_if_needed(job, time_limit):
    # type: (Job, float) -> Result
    """Run a job in its own process. If it lacks libcuda, run it again with a stub of that library.

    The facts of a job that passed only with a stub have ``stubbed`` set. A job that cannot work
    with the stub either is skipped.
    """
    result = run_with_output(functools.partial(_run_and_note_stub, job), time_limit)
    if not driver_stub.is_missing_driver(result.get("detail", "")):
        return result
    retry = run_with_output(functools.partial(_run_with_stub, job), time_limit)
    detail = retry.get("detail", "")
    is_fault = _FAULT_OF_IMAGE.search(detail) and not driver_stub.is_missing_driver(detail)
    if retry["status"] != "failed" or is_fault:
        return retry
    return dict(retry, status="skipped", detail="it works only where there is a driver: " + detail)


def _run_and_note_stub(job):
    # type: (Job) -> Dict[str, Any]
    # The runner loads NVIDIA's stub in advance, if the image has it.
    facts = job()
    return dict(facts, stubbed=True) if driver_stub.is_image_stub_in_use() else facts


def _run_with_stub(job):
    # type: (Job) -> Dict[str, Any]
    is_stubbed = driver_stub.load_generated_stub(package_files.find_library_owners())
    return dict(job(), stubbed=is_stubbed)
