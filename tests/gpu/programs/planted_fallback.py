"""As ``sitecustomize``, this makes frameworks compute on the CPU when they are asked for a GPU.

The driver still lists the GPU, and every result is right, so only the device gives it away.
"""

import importlib.machinery
import sys


def plant_in_torch(torch):
    move = torch.Tensor.to

    def stay_on_cpu(tensor, *arguments, **options):
        arguments = ["cpu" if str(value).startswith("cuda") else value for value in arguments]
        return move(tensor, *arguments, **options)

    torch.Tensor.to = stay_on_cpu


def plant_in_jax(jax):
    list_devices, update = jax.devices, jax.config.update
    jax.devices = lambda backend=None: list_devices("cpu")
    jax.config.update = lambda name, value: update(name, "cpu" if "platforms" in name else value)


def plant_in_onnxruntime(onnxruntime):
    create = onnxruntime.InferenceSession.__init__

    def create_on_cpu(session, model, sess_options=None, *_, **__):
        create(session, model, sess_options, ["CPUExecutionProvider"])

    onnxruntime.InferenceSession.__init__ = create_on_cpu


def plant_in_tensorflow(tensorflow):
    device = tensorflow.device
    tensorflow.device = lambda name: device("/CPU:0")


PLANTS = {
    "jax": plant_in_jax,
    "onnxruntime": plant_in_onnxruntime,
    "tensorflow": plant_in_tensorflow,
    "torch": plant_in_torch,
}


class PlantingFinder:
    """Changes a framework as soon as it is imported."""

    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in PLANTS else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_plant(module):
                execute(module)
                PLANTS[name](sys.modules[name])

            spec.loader.exec_module = execute_and_plant
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, PlantingFinder())
