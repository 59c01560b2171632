"""Judge whether wheels run on the target's machines, before they are downloaded."""

import posixpath
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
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
        judge = _MachineJudge(name, version, machine, cuda, matrix)
        if not judge.is_in_doubt(scan):
            continue
        # One binary may decide the matter, such as one whose PTX is too new for the driver.
        for binary in reversed(scan.binaries):
            if binary.partial and judge.judge_best_case(scan, binary).problems:
                scan = read_on(file, indexes, scan, [binary.path], judge.is_settled)
                break
        if judge.is_in_doubt(scan):
            scan = read_on(file, indexes, scan, scan.unfinished, judge.is_settled)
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
        judge = _MachineJudge(name, version, machine, cuda, matrix)
        verdict = judge.judge(scan.binaries)
        if judge.is_in_doubt(scan):
            doubt = "Only a part of the wheel was read, so the audit will decide."
            verdict = Verdict(ptx_warnings=(f"{verdict.problems[0].message} {doubt}",))
        verdicts.append(verdict)
        if scan.error:
            text = f"Only the audit can check {name} {version} for the GPU. {scan.error}"
            verdicts.append(Verdict(ptx_warnings=(text,)))
    return combine_verdicts(verdicts)


class _MachineJudge(NamedTuple):
    """Judges one release for one machine, from a wheel that may be only partly read."""

    name: str
    version: str
    machine: Machine
    cuda: str | None
    matrix: Matrix

    def judge(self, binaries: Sequence[GpuBinary]) -> Verdict:
        return judge_package(
            self.name, self.version, binaries, self.machine, self.cuda, self.matrix
        )

    def is_in_doubt(self, scan: WheelScan) -> bool:
        """Return whether the wheel has a problem that its unread part might disprove."""
        return bool(self.judge(scan.binaries).problems) and not self.judge_best_case(scan).problems

    def is_settled(self, scan: WheelScan) -> bool:
        return not self.is_in_doubt(scan)

    def judge_best_case(self, scan: WheelScan, as_read: GpuBinary | None = None) -> Verdict:
        """Judge the wheel as if all that is unread were for this machine, except in ``as_read``."""
        native = (sm_name(self.machine.compute_capability or "0.0"),)
        binaries = []
        for binary in scan.binaries:
            if binary.partial and binary != as_read and not self._is_cuda_too_new(binary):
                binary = structs.replace(
                    binary, targets=native, kernels=native, fatbins={}, zstd=False
                )
            binaries.append(binary)
        size = sum(binary.size for binary in scan.binaries)
        for path in scan.unread:
            binaries.append(GpuBinary(posixpath.basename(path), path, native, native, size=size))
        return self.judge(binaries)

    def _is_cuda_too_new(self, binary: GpuBinary) -> bool:
        """Return whether the CUDA that built a binary can no longer compile for the GPU."""
        built_with = infer_cuda_series(binary, self.matrix)
        architecture = self.matrix.architectures.get(self.machine.compute_capability or "")
        if not (built_with and architecture and architecture.last_cuda):
            return False
        return parse_version(built_with) > parse_version(architecture.last_cuda)
