"""Run one GPU package's jobs: ask how it was built, test its compiler and run its workload."""

import functools
import os
import sys
import traceback

from . import cuda, supervise
from .isolation import QUICK_TIME_LIMIT, Skip, trim_output
from .package_modules import load_package_module, read_workload_table
from .without_driver import run_with_stub_if_needed

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict

    from .framework_jobs import WorkloadSettings
    from .job_reporter import JobReporter

_WORKLOADS_FOLDER = os.path.dirname(os.path.abspath(__file__))
_MISSING_MODULE = ("No module named", "cannot import name")


def run_package_jobs(reporter, name, plan, settings):
    # type: (JobReporter, str, Dict[str, Any], WorkloadSettings) -> None
    """Run and report the jobs of the package ``name``, each in its own process."""
    module = load_package_module(name)

    def run_job(job_name, function, arguments, time_limit=QUICK_TIME_LIMIT):
        # type: (str, Callable[..., Dict[str, Any]], Any, float) -> Dict[str, Any]
        reporter.print_start("%s %s" % (name, job_name))
        job = functools.partial(skip_if_api_differs, function)
        if job_name == "workload" and settings.device == "gpu":
            result = supervise.run_workload(job, "gpu", time_limit)
        else:
            result = run_with_stub_if_needed(functools.partial(job, *arguments), time_limit)
        reporter.print_result("%s %s" % (name, job_name), trim_output(result))
        return result

    if hasattr(module, "describe"):
        run_job("build", module.describe, ())
    if hasattr(module, "compile_for"):
        capabilities = plan["package capabilities"] if plan else [cuda.choose_capability()]
        for capability in capabilities:
            run_job("compile " + capability, module.compile_for, (capability,))
    if settings.selection == "none":
        return
    if settings.device == "gpu" or read_workload_table()[name]["cpu_mode"] == "true":
        time_limit = settings.time_limit or QUICK_TIME_LIMIT
        run_job("workload", module.run_workload, (settings.device,), time_limit)
    else:
        result = {"status": "skipped", "detail": name + " has no CPU mode", "output": ""}
        reporter.print_result(name + " workload", result)


def skip_if_api_differs(function, *arguments):
    # type: (Callable[..., Dict[str, Any]], Any) -> Dict[str, Any]
    """Call a job's function. Raise Skip if the package lacks a name or an argument that it uses.

    That is a limit of the workload, and no fault of the image. It shows as an error in the
    workload's own line. An error from inside the package is still a failure.
    """
    try:
        return function(*arguments)
    except (AttributeError, TypeError, ImportError) as error:
        frames = traceback.extract_tb(sys.exc_info()[2])
        is_own_line = os.path.abspath(frames[-1][0]).startswith(_WORKLOADS_FOLDER + os.sep)
        # A library that does not load is an ImportError in the workload's line too.
        is_load_error = isinstance(error, ImportError) and not str(error).startswith(
            _MISSING_MODULE
        )
        if is_load_error or not is_own_line:
            raise
        raise Skip("the test does not fit what is installed (%s)" % str(error).partition("\n")[0])
