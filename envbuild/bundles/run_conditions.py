"""What surrounds a command beyond its lock, and how that differs between two machines."""

import hashlib
from typing import Self

from msgspec import Struct

from envbuild import __version__
from envbuild.bundles.record import Device, Setting
from envbuild.bundles.sandbox import Sandbox
from envbuild.image.debian_packages import system_packages
from envbuild.locking.update.lock_diff import Change
from envbuild.model.lock import Lock


class Difference(Struct, frozen=True):
    what: str
    sender: str | None
    here: str | None
    """None where one side has no such thing."""

    @classmethod
    def of(cls, change: Change) -> Self:
        return cls(change.name, change.before, change.after)


def setting_of(sandbox: Sandbox, lock: Lock) -> Setting:
    engine, image = sandbox.engine, sandbox.image
    # Debian is one layer. An image that came in a bundle has no base beside it to look at.
    own = engine.image(lock.base) if lock.base else None
    layers = own.layers if own else image.layers[:1]
    return Setting(
        envbuild=__version__,
        engine=engine.description,
        emulated=engine.emulates_amd64,
        gpus=tuple(Device(m.gpu, m.compute_capability, m.driver) for m in sandbox.machines),
        base=hashlib.sha256(" ".join(layers).encode()).hexdigest()[:12],
        system={package.name: package.version for package in system_packages(engine, image)},
    )


def differences(sender: Setting, here: Setting, *, same_image: bool) -> list[Difference]:
    """The likeliest to matter come first."""
    before, after = _facts(sender, same_image), _facts(here, same_image)
    names = dict.fromkeys([*before, *after])
    found = (Difference(name, before.get(name), after.get(name)) for name in names)
    return [difference for difference in found if difference.sender != difference.here]


def _facts(setting: Setting, same_image: bool) -> dict[str, str | None]:
    facts = {
        "GPU": ", ".join(device.machine.gpu_label for device in setting.gpus) or None,
        "driver": next((device.driver for device in setting.gpus), None),
        "processor": "emulated x86-64" if setting.emulated else "x86-64",
        "engine": setting.engine,
        "envbuild": setting.envbuild,
    }
    if not same_image:
        facts["base image"] = setting.base
        facts |= {f"Debian's {name}": release for name, release in setting.system.items()}
    return facts
