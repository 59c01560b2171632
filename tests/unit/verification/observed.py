"""Sample locks, and the job results of a sound image of each, which tests then alter."""

from msgspec import structs

from envbuild.matrix.tables import load_shipped_matrix
from envbuild.model.certificate import ImageName, Level, VerificationHost
from envbuild.model.conda_package import CondaPackage
from envbuild.model.lock import Lock, LockedFile
from envbuild.model.stack import Stack
from envbuild.model.target import Target
from envbuild.verification.audit.audit_image import ProbeConditions
from envbuild.verification.build_certificate import VerificationPlan, build_certificate
from envbuild.verification.discover import inspect_observations
from envbuild.verification.gpu_choice import GpuChoice
from envbuild.verification.inspected_stack import inspect_lock, locked_frameworks
from envbuild.verification.observations import JobResult, Observations

KERNELS = ["sm_60", "sm_75", "sm_80", "sm_90"]
WORKLOADS = ("matmul", "conv", "half", "train")
_SHA = "a" * 64
_LIBRARIES = {"cudart": ("nvidia-cuda-runtime", "12.6"), "cudnn": ("nvidia-cudnn", "9.5.1")}


def lock_of(stack, versions):
    wheels = (
        LockedFile(name, v, f"{name.replace('-', '_')}-{v}-py3-none-any.whl", _SHA, 1, "packages")
        for name, v in versions.items()
    )
    python = CondaPackage("python", "3.12.1", "linux-64", "python-3.12.1-0.conda", _SHA, 1)
    return Lock(1, "linux/amd64", stack, ("six",), (python,), tuple(wheels))


_PLAIN = {"six": "1.17.0"}
_CUDA = {**_PLAIN, "nvidia-cuda-runtime": "12.6.77", "nvidia-cudnn": "9.5.1.17"}
TORCH = lock_of(Stack({"torch": "2.7.1"}, "3.12", "12.6", "9.5.1"), {**_CUDA, "torch": "2.7.1"})
CUPY = lock_of(Stack({"cupy": "13.6.0"}, "3.12", "12.6", None), {**_CUDA, "cupy-cuda12x": "13.6.0"})
PLAIN = lock_of(Stack({}, "3.12", None, None), _PLAIN)


def library(name, own=None, **changes):
    package, version = _LIBRARIES[name]
    own = own or f"/cuda/lib{name}.so.{version}"
    found = {"name": name, "package": package, "version": version, "own": own, "loaded": [own]}
    return found | changes


def binary(file, targets=KERNELS, **more):
    targets = targets.split() if isinstance(targets, str) else targets
    return {"file": file, "path": f"/{file}", "targets": targets, "kernels": targets} | more


class Seen:
    """A sound image's job results, on the CPU or on ``gpu``."""

    def __init__(self, lock=TORCH, gpu=None):
        self.lock, self.gpu, self.results = lock, gpu, {}
        wheels = [{"name": wheel.name, "version": wheel.version} for wheel in lock.distributions]
        self.set("packages", python="3.12", wheels=wheels, conda=[_SHA], debian=["git"])
        self.set("packages", missing=[], broken=[], changed=[])
        self.set("packages", toolkit=[package.sha256 for package in lock.toolkit])
        self.set("import six", modules=["six"])
        self.set("binaries", binaries=[]).set("driver files", libraries=[])
        for name, version in lock.stack.frameworks.items():
            self.set(f"{name} kernels", binaries=[{"file": "lib.so", "kernels": KERNELS}])
            self.set(f"{name} import", version=version, libraries=list(map(library, _LIBRARIES)))
            self.set(f"{name} extensions", packages=[])
            for workload in WORKLOADS:
                self.set(f"{name} {workload}", gpu=gpu and gpu.gpu)
        if "cupy" in lock.stack.frameworks:
            self.set("cupy compile 7.5")

    def set(self, name, **facts):
        found = self.results.get(name, JobResult(name, "passed"))
        self.results[name] = structs.replace(found, facts=found.facts | facts)
        return self

    def end(self, name, status, detail="boom"):
        self.results[name] = JobResult(name, status, detail)
        return self

    def inspect_stack(self, seen):
        return inspect_lock(self.lock, load_shipped_matrix())

    def certificate(
        self, *gpus, driver="580", require=Level.BUILT, device=None, workloads="quick", **setting
    ):
        """For these GPUs, or a T4. ``None`` names no GPU."""
        target = Target.parse(filter(None, gpus or ["T4"]), driver)
        seen, device = (
            Observations(self.results, "the container ended"),
            device or GpuChoice(self.gpu),
        )
        compiled_for = target.capabilities or ["7.5"]
        plan = VerificationPlan(
            self.inspect_stack(seen), target, require, device, workloads, compiled_for
        )
        image, host = ImageName("image", "sha256:0"), VerificationHost("docker", False, None)
        return build_certificate(
            plan, seen, image, host, ProbeConditions(device.gpu is not None, **setting)
        )

    def check(self, name, *gpus, **options):
        return next(c for c in self.certificate(*gpus, **options).checks if c.name == name)

    def verdict(self, name, *gpus, **options):
        check = self.check(name, *gpus, **options)
        return check.status, check.cause

    def names(self, *gpus, **options):
        return [check.name for check in self.certificate(*gpus, **options).checks]


class Found(Seen):
    """The same results from an environment that has no lock."""

    def __init__(self, lock=TORCH, gpu=None):
        super().__init__(lock, gpu)
        versions = {wheel.name: wheel.version for wheel in lock.distributions}
        self.set("census", python="3.12", versions=versions, named=["six"], compiled=["six"])
        self.set("census", nvidia=[])
        for framework in locked_frameworks(lock, load_shipped_matrix()):
            own = [binary("lib.so", pattern=pattern) for pattern in framework.essential]
            self.set(f"{framework.name} kernels", binaries=own)

    def inspect_stack(self, seen):
        return inspect_observations(
            locked_frameworks(self.lock, load_shipped_matrix()), seen, load_shipped_matrix()
        )
