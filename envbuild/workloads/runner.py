"""Decide the order of the probes and the frameworks' jobs, and which of them run in parallel."""

import functools
import os
import traceback

from . import cuda, probe_jobs
from .background import BackgroundJobs
from .framework_jobs import FrameworkJobs
from .framework_modules import load_framework_module
from .isolation import exit_with_parent
from .package_jobs import run_package_jobs
from .probes import driver_stub

MYPY = False
if MYPY:
    from typing import Any, Dict, Sequence

    from .framework_jobs import WorkloadSettings
    from .job_reporter import JobReporter


def run_all_jobs(reporter, plan, frameworks, packages, settings):
    # type: (JobReporter, Dict[str, Any], Sequence[str], Sequence[str], WorkloadSettings) -> None
    """Run the probes that the plan requests, and the jobs of each framework and GPU package.

    The plan comes from envbuild's verification. It is empty when a user runs the workloads.
    """
    # These probes look for the driver, so they must run before its stub is loaded.
    probe_jobs.run_environment_probes(reporter, plan, frameworks)
    is_stubbed = settings.device == "cpu" and driver_stub.load_image_stub()

    file_probes = BackgroundJobs(functools.partial(probe_jobs.run_file_probes, reporter, plan))
    if plan.get("devices"):
        reporter.run_job("devices", cuda.query_devices)
    import_probes = BackgroundJobs(functools.partial(probe_jobs.run_import_probes, reporter, plan))

    # Sometimes the package imports cannot run alongside the frameworks' jobs. An import may start
    # using the GPU, and some GPUs allow only one process at a time. Also, a framework with an empty
    # PRELOAD may not support two imports at once: Theano, for example, locks its cache.
    imports_must_finish_first = settings.device == "gpu" or not all(
        load_framework_module(name).PRELOAD for name in frameworks
    )
    if imports_must_finish_first:
        reporter.record_outcome(import_probes.wait())

    for name in frameworks:
        _run_framework(reporter, name, plan, settings, is_stubbed)
    for name in packages:
        run_package_jobs(reporter, name, plan, settings)

    reporter.record_outcome(file_probes.wait())
    if not imports_must_finish_first:
        reporter.record_outcome(import_probes.wait())


def _run_framework(reporter, name, plan, settings, is_stubbed):
    # type: (JobReporter, str, Dict[str, Any], WorkloadSettings, bool) -> None
    """Run a framework's jobs in a child process, and wait for them.

    The separate process keeps the libraries that one framework loads from affecting the next
    framework.
    """
    parent_pid = os.getpid()
    child_pid = os.fork()
    if child_pid == 0:
        try:
            exit_with_parent(parent_pid)
            FrameworkJobs(reporter, name, plan, settings).run_all(is_stubbed)
            os._exit(1 if reporter.has_failures else 0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    _, wait_status = os.waitpid(child_pid, 0)
    reporter.record_outcome(wait_status == 0)
