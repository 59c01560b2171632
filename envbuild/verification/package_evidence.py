"""Say for each GPU package what was run, and what was not."""

from collections.abc import Sequence

from envbuild.model.certificate import Check, Level, PackageEvidence
from envbuild.verification.package_info import PackageInfo


def list_package_evidence(
    packages: Sequence[PackageInfo], checks: Sequence[Check], level: Level | None, *, on_gpu: bool
) -> tuple[PackageEvidence, ...]:
    """Return the strongest evidence that the checks give for each package."""
    passed = {check.name for check in checks if check.status == "passed"}
    rows = []
    for package in packages:
        name, version = package.name, package.version
        if not (level and level.reaches(Level.AUDITED)):
            rows.append(PackageEvidence(name, version, "none"))
        elif f"{name} workload" in passed:
            rows.append(PackageEvidence(name, version, "gpu" if on_gpu else "cpu"))
        elif f"{name} compiler" in passed:
            rows.append(PackageEvidence(name, version, "compiled"))
        else:
            rows.append(PackageEvidence(name, version, "audited"))
    return tuple(rows)


def list_packages_not_run(packages: Sequence[PackageInfo], checks: Sequence[Check]) -> list[str]:
    """Return sentences that name the packages whose code computed nothing here.

    A dependency without a workload is left out, because it is usually a part of another package.
    """
    skipped_checks = {check.name for check in checks if check.status == "skipped"}
    skipped = [package.name for package in packages if f"{package.name} workload" in skipped_checks]
    without_workload = [
        package.name for package in packages if package.is_requested and not package.workload
    ]
    lines = []
    if skipped:
        lines.append(f"Running {', '.join(skipped)}: no workload could run here.")
    if without_workload:
        lines.append(f"Running {', '.join(without_workload)}: envbuild has no workload for that.")
    return lines
