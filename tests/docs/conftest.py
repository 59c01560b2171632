from tests.integration.conftest import docker, give_base, no_gpu  # noqa: F401
