"""Judge whether wheels run on the target's machines, before they are downloaded."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from envbuild.compatibility.device_code import judge_package
from envbuild.indexes.python_index import IndexFile, PackageIndexes
from envbuild.locking.wheel_scan.scanner import scan_wheel
from envbuild.matrix.tables import Matrix
from envbuild.model.gpu_binary import WheelScan
from envbuild.model.target import Machine
from envbuild.model.verdict import Verdict, combine_verdicts

_PARALLEL_WHEELS = 12


class JudgedWheel(NamedTuple):
    """What was read from a wheel, and whether that runs on the machines."""

    scan: WheelScan
    verdict: Verdict


def judge_wheels(
    files: Mapping[str, IndexFile],
    machines: Sequence[Machine],
    cuda: str | None,
    indexes: PackageIndexes,
    matrix: Matrix,
) -> dict[str, JudgedWheel]:
    """Judge several wheels side by side. The keys are the packages' normalised names."""
    with ThreadPoolExecutor(_PARALLEL_WHEELS) as pool:
        futures = {
            name: pool.submit(judge_wheel, name, file, machines, cuda, indexes, matrix)
            for name, file in files.items()
        }
        try:
            return {name: future.result() for name, future in futures.items()}
        except KeyboardInterrupt:
            indexes.http.cancel_transfers()
            pool.shutdown(cancel_futures=True)
            raise


def judge_wheel(
    name: str,
    file: IndexFile,
    machines: Sequence[Machine],
    cuda: str | None,
    indexes: PackageIndexes,
    matrix: Matrix,
) -> JudgedWheel:
    """Judge a wheel by its first kernels, and read the rest before refusing it for those.

    ``cuda`` is the CUDA series of the image's framework, if it has one.
    """
    version = str(file.version)
    scan = scan_wheel(file, indexes)
    if (
        not scan.is_complete
        and _judge_binaries(name, version, scan, machines, cuda, matrix).problems
    ):
        scan = scan_wheel(file, indexes, thorough=True)
    return JudgedWheel(scan, judge_scan(name, version, scan, machines, cuda, matrix))


def judge_scan(
    name: str,
    version: str,
    scan: WheelScan,
    machines: Sequence[Machine],
    cuda: str | None,
    matrix: Matrix,
) -> Verdict:
    """Judge what was read from a wheel. What the unread part might disprove is only a warning."""
    verdict = _judge_binaries(name, version, scan, machines, cuda, matrix)
    if verdict.problems and not scan.is_complete:
        return Verdict(ptx_warnings=tuple(problem.message for problem in verdict.problems))
    return verdict


def _judge_binaries(
    name: str,
    version: str,
    scan: WheelScan,
    machines: Sequence[Machine],
    cuda: str | None,
    matrix: Matrix,
) -> Verdict:
    return combine_verdicts(
        judge_package(name, version, scan.binaries, machine, cuda, matrix) for machine in machines
    )
