"""Print the result of each job, as JSON lines for envbuild or as text for a user."""

import json
import sys

from .isolation import QUICK_TIME_LIMIT, run_isolated

MYPY = False
if MYPY:
    from typing import Optional

    from .isolation import Job, Result


class JobReporter(object):
    """Prints the results of jobs, and remembers whether any job has failed."""

    def __init__(self, as_json):
        # type: (bool) -> None
        self.as_json = as_json
        self.has_failures = False

    def run_job(self, name, job, time_limit=QUICK_TIME_LIMIT):
        # type: (str, Job, float) -> bool
        """Run a job in its own process and print its result. Return whether it passed."""
        self.print_start(name)
        return self.print_result(name, run_isolated(job, time_limit))

    def print_start(self, name):
        # type: (str) -> None
        """Print that a job has started, if the output is JSON.

        envbuild uses this line to show progress, and to tell which job was running if no result
        follows.
        """
        if self.as_json:
            print_line(json.dumps({"name": name, "status": "started"}))

    def print_result(self, name, result):
        # type: (str, Result) -> bool
        """Print a job's result, and return whether the job passed."""
        if result["status"] == "failed":
            self.has_failures = True
        if self.as_json:
            print_line(json.dumps(dict(result, name=name)))
        else:
            detail = result.get("detail") or result["facts"].get("summary", "")
            text = "%-8s %-22s %s\n%s" % (result["status"], name, detail, result["output"])
            print_line(text.strip())
        return bool(result["status"] == "passed")

    def record_outcome(self, succeeded):
        # type: (Optional[bool]) -> None
        """Record whether some jobs succeeded, after they have printed their own results.

        This is needed for jobs in a child process, which cannot set ``has_failures`` in this
        process.
        """
        if not succeeded:
            self.has_failures = True


def print_line(line):
    # type: (str) -> None
    """Print a line and flush it, with its non-ASCII characters escaped."""
    # The output's encoding may be ASCII, as it is when Python 2 writes to a pipe.
    sys.stdout.write(line.encode("ascii", "backslashreplace").decode("ascii") + "\n")
    sys.stdout.flush()
