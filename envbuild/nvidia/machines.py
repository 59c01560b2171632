"""Turn a GPU name and a driver version, as users type them, into a ``Machine``."""

from envbuild.matrix.tables import Matrix
from envbuild.model.platform import check_gpu_platform
from envbuild.model.target import Machine
from envbuild.nvidia.drivers import parse_driver
from envbuild.nvidia.gpus import parse_gpu


def parse_machine(gpu: str | None, driver: str | None, matrix: Matrix) -> Machine:
    """Return the machine for a GPU's name or compute capability, and a driver version."""
    if driver is not None:
        driver = parse_driver(driver, matrix)
    if gpu is None:
        return Machine(driver=driver)
    model = parse_gpu(gpu, matrix)
    check_gpu_platform(model)
    return Machine(model.name, model.capability, driver)
