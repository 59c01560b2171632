"""Run the smoke workloads of every framework in this environment."""

import argparse
import functools
import importlib
import json
import os
import re
import signal
import sys
import traceback

from . import activation, cuda, supervise
from .background import Aside
from .isolation import abridged, end_with, isolated, recorded
from .probes import (
    binaries,
    cudnn_parts,
    distributions,
    driver_stub,
    environment_inventory,
    extensions,
    imports,
    installed_contents,
    loaded_libraries,
    loader,
    needed_libraries,
)

MYPY = False
if MYPY:
    from typing import Any, Callable, Dict, List, Optional, Sequence

_SUFFIX = "_smoke.py"
_OTHER_NUMPY = re.compile(r"compiled using NumPy 1|_ARRAY_API not found|compiled against A[PB]I")
_QUICK_LIMIT = 180
_SLOW_LIMIT = 900


def main(arguments):
    # type: (Sequence[str]) -> int
    parser = argparse.ArgumentParser(prog="workloads", description=__doc__)
    parser.add_argument("--device", choices=("auto", "cpu", "gpu"), default="auto")
    parser.add_argument("--gpu-index", type=int, metavar="N", help="which GPU; the first is 0")
    parser.add_argument("--workloads", choices=("none", "quick", "full"), default="quick")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="for each workload")
    parser.add_argument("--plan", type=json.loads, help="envbuild's probes, answered as JSON lines")
    options = parser.parse_args(arguments)
    plan = options.plan or {}
    activation.activate()
    if options.gpu_index is not None:
        cuda.use_only(options.gpu_index)
    device = _best_device() if options.device == "auto" else options.device
    names = sorted(plan["frameworks"]) if plan else _installed_frameworks()
    if not names and not plan:
        _say("No framework is installed here, so there is nothing to run.")
        return 1
    session = _Session(bool(plan), options.time_limit)
    if plan.get("python"):
        session.run("python", _this_python)
    if plan.get("census"):
        session.run(
            "census", functools.partial(environment_inventory.take, list(map(_module, names)))
        )
    if plan.get("driver files"):
        session.run("driver files", driver_stub.on_the_path)
    stubbed = device == "cpu" and driver_stub.load_the_images()
    reading = Aside(functools.partial(_read_files, session, plan))
    if plan.get("devices"):
        session.run("devices", cuda.devices)
    importing = Aside(functools.partial(_import_packages, session, plan))
    # An import may take the GPU, and some admit one process at a time. So does Theano's cache.
    must_wait = device == "gpu" or not all(_module(name).PRELOAD for name in names)
    if must_wait:
        session.take(importing.join())
    for name in names:
        # A process for each, so that what one framework preloads never meets another.
        runner, pid = os.getpid(), os.fork()
        if pid == 0:
            try:
                end_with(runner)
                _framework(session, name, plan, device, options.workloads, stubbed)
                os._exit(int(session.failed))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        session.failed = os.waitpid(pid, 0)[1] != 0 or session.failed
    session.take(reading.join())
    if not must_wait:
        session.take(importing.join())
    return int(session.failed)


def _read_files(session, plan):
    # type: (_Session, Dict[str, Any]) -> bool
    if plan.get("packages"):
        session.run(
            "packages", functools.partial(installed_contents.installed, plan.get("toolkit"))
        )
    if plan.get("binaries"):
        job = functools.partial(binaries.everywhere, plan["binaries"], plan.get("toolkit"))
        session.run("binaries", job, _SLOW_LIMIT)
    for name, patterns in sorted(plan.get("frameworks", {}).items()):
        session.run(name + " kernels", functools.partial(binaries.matching, patterns))
    return not session.failed


def _import_packages(session, plan):
    # type: (_Session, Dict[str, Any]) -> bool
    """Import the named packages and all that have GPU binaries, and trace those binaries."""
    gpu_binaries = {}  # type: Dict[str, List[str]]
    if "gpu packages" in plan:
        gpu_binaries = needed_libraries.gpu_binaries_by_package(plan["gpu packages"]["except"])
    named = list(plan.get("imports", ()))
    for name in named + sorted(set(gpu_binaries) - set(named)):
        paths = gpu_binaries.get(name, [])
        imported = session.run("import " + name, functools.partial(_import_and_trace, name, paths))
        if paths and not imported:
            session.run(name + " libraries", functools.partial(_trace_anyway, name, paths))
    return not session.failed


def _import_and_trace(name, paths):
    # type: (str, Sequence[str]) -> Dict[str, Any]
    facts = imports.import_package(name)
    if paths:
        facts.update(needed_libraries.trace(paths))
    return facts


def _trace_anyway(name, paths):
    # type: (str, Sequence[str]) -> Dict[str, Any]
    """An import that stops for want of a driver may still have loaded libraries by then."""
    try:
        imports.import_package(name)
    except Exception:
        traceback.print_exc()
    return needed_libraries.trace(paths)


def _framework(session, name, plan, device, choice, stubbed):
    # type: (_Session, str, Dict[str, Any], str, str, bool) -> None
    module = _module(name)
    work = functools.partial(_workloads, session, name, device, choice)
    # One import serves all the workloads, which start while the framework is still being audited.
    # Not on a GPU, which a forked process may be unable to use.
    is_early = device == "cpu" and choice != "none" and module.PRELOAD
    early = Aside(work, functools.partial(_preload, module.PRELOAD)) if is_early else None
    if not _imports(session, name, plan, stubbed, device):
        if early:
            early.abandon()
        return
    if plan.get("extensions"):
        job = functools.partial(extensions.survey, module, name)
        session.run(name + " extensions", job, _SLOW_LIMIT)
    if hasattr(module, "compile_for"):
        for capability in plan["capabilities"] if plan else [_default_capability(module)]:
            job = functools.partial(module.compile_for, capability)
            session.run("%s compile %s" % (name, capability), job, _quick_limit(module))
    passed = early.join() if early else None
    session.take(work() if passed is None else passed)


def _preload(modules):
    # type: (Sequence[str]) -> None
    signal.alarm(_QUICK_LIMIT)
    for module in modules:
        importlib.import_module(module)
    signal.alarm(0)


def _workloads(session, name, device, choice):
    # type: (_Session, str, str, str) -> bool
    module = _module(name)
    for workload in {"none": [], "quick": module.QUICK}.get(choice, module.FULL):
        limit = _quick_limit(module) if workload in module.QUICK else _SLOW_LIMIT
        session.work("%s %s" % (name, workload.__name__), workload, device, limit)
    return not session.failed


def _quick_limit(module):
    # type: (Any) -> float
    return float(getattr(module, "TIME_LIMIT", _QUICK_LIMIT))


def _imports(session, name, plan, stubbed, device):
    # type: (_Session, str, Dict[str, Any], bool, str) -> bool
    """Whether the framework imports. One that links to the driver gets a stub if it must."""
    label, module = name + " import", _module(name)
    session.announce(label)
    result = recorded(functools.partial(_describe, module, plan, stubbed), _QUICK_LIMIT)
    lacks_driver = (
        driver_stub.SONAME + ": cannot open" in result.get("detail", "") + result["output"]
    )
    if lacks_driver and device == "cpu" and driver_stub.load_for(distributions.locate(name + "*")):
        result = recorded(functools.partial(_describe, module, plan, True), _QUICK_LIMIT)
    # A module for another NumPy may only print this, and crash when it is first given an array.
    if result["status"] == "passed" and _OTHER_NUMPY.search(result["output"]):
        result["facts"]["numpy_complained"] = True
    return session.report(label, abridged(result))


def _default_capability(module):
    # type: (Any) -> str
    """What a compiler is tried on when the workloads are run by hand."""
    found = isolated(cuda.devices, _QUICK_LIMIT)
    if found["status"] == "passed":
        return str(found["facts"]["devices"][0]["capability"])
    return str(getattr(module, "CAPABILITY", "7.5"))


class _Session(object):
    """Runs jobs one after another, and reports each."""

    def __init__(self, as_json, workload_limit):
        # type: (bool, Optional[float]) -> None
        self.as_json, self.workload_limit = as_json, workload_limit
        self.failed = False

    def run(self, name, job, time_limit=_QUICK_LIMIT):
        # type: (str, Callable[[], Dict[str, Any]], float) -> bool
        self.announce(name)
        return self.report(name, isolated(job, time_limit))

    def work(self, name, workload, device, time_limit):
        # type: (str, Callable[[str], Dict[str, Any]], str, float) -> None
        self.announce(name)
        self.report(name, supervise.run(workload, device, self.workload_limit or time_limit))

    def take(self, passed):
        # type: (Optional[bool]) -> None
        """Count the outcome of jobs that were reported elsewhere."""
        self.failed = self.failed or not passed

    def announce(self, name):
        # type: (str) -> None
        if self.as_json:
            _say(json.dumps({"name": name, "status": "started"}))

    def report(self, name, result):
        # type: (str, Dict[str, Any]) -> bool
        result = dict(result, name=name)
        self.failed = self.failed or result["status"] == "failed"
        _say(json.dumps(result) if self.as_json else _for_people(result))
        return bool(result["status"] == "passed")


def _best_device():
    # type: () -> str
    found = isolated(cuda.devices, _QUICK_LIMIT)
    if found["status"] == "passed":
        return "gpu"
    _say("No GPU will be tested (%s)." % found["detail"])
    return "cpu"


def _describe(module, plan, stubbed):
    # type: (Any, Dict[str, Any], bool) -> Dict[str, Any]
    """What the framework says of itself, and the CUDA libraries as it sees them."""
    facts = module.describe()
    # First, while the loader cannot be helped by libraries that the survey has loaded.
    unmet = loaded_libraries.unmet(
        *(facts.get(key, ()) for key in ("plugins", "sonames", "openers"))
    )
    if plan.get("locked"):
        found = loaded_libraries.survey(plan.get("toolkit"), plan.get("sonames", ()))
    else:
        found = loaded_libraries.in_use()
    parts = cudnn_parts.survey()
    used = sorted(loader.mapped() | {part["path"] for part in parts if part["path"]})
    return dict(
        facts,
        unmet=list(facts.get("unmet", ())) + unmet,
        libraries=found,
        cudnn_parts=parts,
        binaries=binaries.with_kernels(used),
        stubbed=stubbed,
        summary=facts["version"],
    )


def _this_python():
    # type: () -> Dict[str, Any]
    return {
        "executable": sys.executable,
        "prefix": "%s %d.%d" % ((sys.prefix,) + sys.version_info[:2]),
        "frameworks": _installed_frameworks(),
    }


def _installed_frameworks():
    # type: () -> List[str]
    folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "frameworks")
    names = [file[: -len(_SUFFIX)] for file in os.listdir(folder) if file.endswith(_SUFFIX)]
    return sorted(name for name in names if _is_installed(name))


def _is_installed(name):
    # type: (str) -> bool
    """A framework that is no Python package says for itself where it is."""
    as_package = functools.partial(distributions.locate, name + "/__init__.py")
    return bool(getattr(_module(name), "locate", as_package)())


def _module(name):
    # type: (str) -> Any
    return importlib.import_module("%s.frameworks.%s_smoke" % (__name__.rpartition(".")[0], name))


def _for_people(result):
    # type: (Dict[str, Any]) -> str
    detail = result.get("detail") or result["facts"].get("summary", "")
    return (
        "%-8s %-22s %s\n%s" % (result["status"], result["name"], detail, result["output"])
    ).strip()


def _say(line):
    # type: (str) -> None
    # The terminal's encoding may be ASCII, as it is in Python 2 under a pipe.
    sys.stdout.write(line.encode("ascii", "backslashreplace").decode("ascii") + "\n")
    sys.stdout.flush()
