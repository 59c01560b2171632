"""Stand-ins for a GPU's driver. They list devices and compute nothing."""

import json
import os
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest

# Looked up before a test empties the PATH.
_GCC, _PATH = shutil.which("gcc"), os.environ["PATH"]

_DRIVER = """
#include <stdio.h>
#include <stdlib.h>
static const struct { const char *name; int major, minor; } gpus[] = {%(gpus)s};
int cuInit(unsigned flags) { return %(status)d; }
int cuDeviceGetCount(int *count) { *count = sizeof gpus / sizeof *gpus; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "%%s", gpus[device].name);
    return 0;
}
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? gpus[device].major : gpus[device].minor;
    return which != 75 && which != 76;
}
int nvmlInit_v2(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "%(driver)s");
    return 0;
}
"""


def compile_library(path, source, needs=(), linker=()):
    """Make a shared library of C source, or skip the test where there is no gcc."""
    flags = ["-shared", "-fPIC", "-Wl,--no-as-needed", f"-Wl,-soname,{path.name}"]
    flags += [f"-Wl,{flag}" for flag in linker]
    flags += [flag for need in needs for flag in (f"-L{need.parent}", f"-l:{need.name}")]
    return _compile(path, source, flags)


def _compile(path, source, flags):
    if _GCC is None:
        pytest.skip("there is no gcc")
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [_GCC, "-xc", "-", "-o", path, *flags]
    subprocess.run(command, input=source, text=True, check=True, env={"PATH": _PATH})
    return path


def fake_driver(folder, gpus, driver="580.65.06", status=0):
    """Write libcuda and libnvidia-ml for (name, capability) pairs. cuInit returns ``status``."""
    rows = ", ".join(f'{{"{name}", {cc.replace(".", ", ")}}}' for name, cc in gpus)
    source = _DRIVER % {"gpus": rows, "driver": driver, "status": status}
    shutil.copy(compile_library(folder / "libcuda.so.1", source), folder / "libnvidia-ml.so.1")
    return folder


class Card(NamedTuple):
    name: str
    capability: str
    uuid: str
    bus: str
    minor: int


RELEASE = "535.104.05"
# As on real machines, neither CUDA's order nor that of the device nodes is the order on the bus.
T4 = Card("Tesla T4", "7.5", "GPU-aaaaaaaa-0000-0000-0000-000000000000", "0000:1a:00.0", 1)
L4 = Card("NVIDIA L4", "8.9", "GPU-bbbbbbbb-0000-0000-0000-000000000000", "0000:3b:00.0", 2)
A100 = Card("NVIDIA A100", "8.0", "GPU-cccccccc-0000-0000-0000-000000000000", "0000:5e:00.0", 0)
BY_BUS, FASTEST_FIRST = (T4, L4, A100), (A100, L4, T4)

# A card is there if its node opens: in a container, or outside one under the machine's root.
_CARDS = """
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static const struct { const char *name, *capability, *uuid, *bus, *node; } cards[] = {%(cards)s};
enum { CARDS = sizeof cards / sizeof *cards };
static int opens(const char *node) {
    char outside[4096];
    snprintf(outside, sizeof outside, "%%s%%s", %(root)s, node);
    return open(node, O_RDWR) >= 0 || open(outside, O_RDWR) >= 0;
}
static int is_there(int card) { return opens(cards[card].node) || opens("/dev/dxg"); }
"""
_LIBCUDA = """
static int seen[CARDS], count;
int cuInit(unsigned flags) {
    int there[CARDS], total = 0;
    count = 0;
    char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!opens("/dev/dxg") && !(opens("/dev/nvidiactl") && opens("/dev/nvidia-uvm"))) return 999;
    if (!dlopen("libnvidia-ptxjitcompiler.so.1", RTLD_NOW)) return 221;
    for (int card = 0; card < CARDS; card++) if (is_there(card)) there[total++] = card;
    if (!visible) for (; count < total; count++) seen[count] = there[count];
    else for (char *entry = strtok(strdup(visible), ","); entry; entry = strtok(NULL, ",")) {
        int at = entry[0] == 'G' ? total : atoi(entry);
        for (int n = 0; n < total; n++) if (!strcmp(entry, cards[there[n]].uuid)) at = n;
        if (at < 0 || at >= total) break;
        seen[count++] = there[at];
    }
    return count ? 0 : 100;
}
int cuDeviceGetCount(int *found) { *found = count; return 0; }
int cuDeviceGet(int *device, int index) { *device = seen[index]; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "%s", cards[device].name);
    return 0;
}
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = cards[device].capability[which == 75 ? 0 : 2] - '0';
    return 0;
}
int cuDeviceGetUuid(char *uuid, int device) {
    memset(uuid, 0, 16);
    memset(uuid, (cards[device].uuid[4] - 'a' + 10) * 17, 4);
    return 0;
}
"""
_SMI = """
int main(int argc, char **argv) {
    for (int n = 0; n < CARDS; n++) {
        if (!is_there(n)) continue;
        if (strstr(argv[1], "uuid")) printf("%s, 0000%s\\n", cards[n].uuid, cards[n].bus);
        else printf("%s, RELEASE, %s\\n", cards[n].name, cards[n].capability);
    }
    return 0;
}
""".replace("RELEASE", RELEASE)
_LOOK = """
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#define CALL(name, ...) ((int (*)()) dlsym(cuda, #name))(__VA_ARGS__)
int main(int argc, char **argv) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
    int count = 0, device, status;
    char name[99];
    if (argc > 1) return puts(getenv(argv[1]) ?: "unset") < 0;
    if (!cuda) return puts("no libcuda") < 0;
    if ((status = CALL(cuInit, 0))) return printf("error %d\\n", status) < 0;
    CALL(cuDeviceGetCount, &count);
    for (int n = 0; n < count; n++) {
        CALL(cuDeviceGet, &device, n);
        CALL(cuDeviceGetName, name, sizeof name, device);
        puts(name);
    }
    return 0;
}
"""
# Docker takes device requests if it finds a program of this name, and runs it before a start.
_HOOK = """
import json, pathlib, shutil, sys
state = json.load(sys.stdin)
config = json.loads(pathlib.Path(state["bundle"], "config.json").read_text())
env = dict(entry.split("=", 1) for entry in config["process"]["env"])
if "NVIDIA_REQUIRE_CUDA" in env:
    sys.exit("requirement error: unsatisfied condition: " + env["NVIDIA_REQUIRE_CUDA"])
inside = f"/proc/{state['pid']}/root{config['root']['path']}"
for name in env["NVIDIA_VISIBLE_DEVICES"].split(","):
    for node in spec["containerEdits"]["deviceNodes"] + nodes[name]:
        pathlib.Path(inside + node["path"]).touch()
for mount in spec["containerEdits"]["mounts"]:
    shutil.copy(mount["hostPath"], inside + mount["containerPath"])
"""


def fake_machine(root):
    """The files of a machine with three GPUs and a driver. Its device nodes are /dev/null."""

    def cards(order):
        rows = (
            f'{{"{c.name}", "{c.capability}", "{c.uuid}", "{c.bus.upper()}", '
            f'"/dev/nvidia{c.minor}"}}'
            for c in order
        )
        return _CARDS % {"cards": ", ".join(rows), "root": json.dumps(str(root))}

    libraries = root / "usr/lib64"
    for name, source in (
        ("libcuda", cards(FASTEST_FIRST) + _LIBCUDA),
        ("libnvidia-ptxjitcompiler", ""),
    ):
        link = compile_library(libraries / f"{name}.so.1", source)
        link.symlink_to(link.rename(libraries / f"{name}.so.{RELEASE}").name)
    _compile(root / "usr/bin/nvidia-smi", cards(BY_BUS) + _SMI, ["-ldl"])
    (root / "dev").mkdir()
    for node in ("nvidiactl", "nvidia-uvm", *(f"nvidia{card.minor}" for card in BY_BUS)):
        (root / "dev" / node).symlink_to(os.devnull)
    for card in BY_BUS:
        (folder := root / "proc/driver/nvidia/gpus" / card.bus).mkdir(parents=True)
        (folder / "information").write_text(
            f"Model: \t {card.name}\nDevice Minor: \t {card.minor}\n"
        )
    (root / "proc/driver/nvidia/version").write_text(f"NVRM version: Module  {RELEASE}  Sat\n")
    return root


def compile_look(path):
    """A program that prints the GPUs that libcuda shows it, or else the variable named."""
    return _compile(path, _LOOK, ["-ldl"])


def cdi_spec(machine, names=lambda index, card: [str(index), card.uuid]):
    """A spec for a ``fake_machine``, which knows each GPU by these names."""

    def nodes(*nodes):
        return {"deviceNodes": [{"path": f"/dev/{n}", "hostPath": os.devnull} for n in nodes]}

    named = {name: [card] for n, card in enumerate(BY_BUS) for name in names(n, card)}
    files = {path: f"/usr/lib64/{path.name}" for path in machine.glob("usr/lib64/*.so.1")}
    files[machine / "usr/bin/nvidia-smi"] = "/usr/bin/nvidia-smi"
    mounts = [
        {"hostPath": str(path), "containerPath": inside, "options": ["ro", "bind"]}
        for path, inside in files.items()
    ]
    return {
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": [
            {"name": name, "containerEdits": nodes(*(f"nvidia{card.minor}" for card in cards))}
            for name, cards in (named | {"all": BY_BUS}).items()
        ],
        "containerEdits": nodes("nvidiactl", "nvidia-uvm") | {"mounts": mounts},
    }


def fake_toolkit(folder, machine):
    """The hook behind Docker's device requests. It refuses any image that asks for a CUDA."""
    spec = cdi_spec(machine)
    nodes = {device["name"]: device["containerEdits"]["deviceNodes"] for device in spec["devices"]}
    hook = folder / "nvidia-container-runtime-hook"
    hook.write_text(f"#!{sys.executable} -IS\nspec, nodes = {spec!r}, {nodes!r}\n{_HOOK}")
    hook.chmod(0o755)
    return folder
