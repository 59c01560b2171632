"""Judge whether wheels run on the target's machines, before they are downloaded."""

import posixpath
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from msgspec import structs

from envbuild.compatibility.device_code import infer_cuda_series, judge_package
from envbuild.indexes.python_index import IndexFile, PackageIndexes
from envbuild.locking.wheel_scan.scanner import read_on, scan_wheel
from envbuild.matrix.tables import Matrix
from envbuild.matrix.versions import parse_version, sm_name
from envbuild.model.gpu_binary import GpuBinary, WheelScan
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
    for machine in machines:
        judge = partial(judge_package, name, version, machine=machine, cuda=cuda, matrix=matrix)
        if not judge(scan.binaries).problems:
            continue
        if judge(_assume_the_best(scan, (), machine, matrix)).problems:
            break
        # One binary may decide the matter, such as one whose PTX is too new for the driver.
        for binary in reversed(scan.binaries):
            if binary.partial and judge(_assume_the_best(scan, [binary], machine, matrix)).problems:
                scan = read_on(file, indexes, scan, [binary.path])
                break
        is_certain = judge(_assume_the_best(scan, (), machine, matrix)).problems
        if judge(scan.binaries).problems and not is_certain:
            scan = read_on(file, indexes, scan, scan.unfinished)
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
    verdicts = []
    for machine in machines:
        judge = partial(judge_package, name, version, machine=machine, cuda=cuda, matrix=matrix)
        verdict = judge(scan.binaries)
        if verdict.problems and not judge(_assume_the_best(scan, (), machine, matrix)).problems:
            doubt = "Only a part of the wheel was read, so the audit will decide."
            verdict = Verdict(ptx_warnings=(f"{verdict.problems[0].message} {doubt}",))
        verdicts.append(verdict)
    return combine_verdicts(verdicts)


def _assume_the_best(
    scan: WheelScan, unchanged: Collection[GpuBinary], machine: Machine, matrix: Matrix
) -> list[GpuBinary]:
    """Return a wheel's binaries as they would be if all that is unread were for this machine.

    A problem that remains is certain. The binaries in ``unchanged`` count as completely read.
    """
    native = (sm_name(machine.compute_capability or "0.0"),)
    binaries = []
    for binary in scan.binaries:
        built_with = infer_cuda_series(binary, matrix)
        is_open = binary.partial and binary not in unchanged
        if is_open and not _was_dropped_by(built_with, machine, matrix):
            binary = structs.replace(binary, targets=native, kernels=native, fatbins={}, zstd=False)
        binaries.append(binary)
    binaries += [GpuBinary(posixpath.basename(path), path, native, native) for path in scan.unread]
    return binaries


def _was_dropped_by(cuda: str | None, machine: Machine, matrix: Matrix) -> bool:
    """Return whether a CUDA series can no longer compile for a machine's GPU."""
    architecture = matrix.architectures.get(machine.compute_capability or "")
    if not (cuda and architecture and architecture.last_cuda):
        return False
    return parse_version(cuda) > parse_version(architecture.last_cuda)
