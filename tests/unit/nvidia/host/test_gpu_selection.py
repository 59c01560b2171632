import msgspec
import pytest

from envbuild.matrix.tables import load_matrix
from envbuild.nvidia.host import kernel_module
from envbuild.nvidia.host.gpu_selection import GpuSelection
from envbuild.nvidia.host.local_machine import local_machines
from envbuild.nvidia.host.smi_query import query_gpus, query_machines
from envbuild.util.errors import BadInputError
from tests.support.gpu import A100, BY_BUS, L4, T4, fake_machine

LISTING = f"""GPU 0: Tesla T4 (UUID: {T4.uuid})
GPU 2: NVIDIA A100 (UUID: {A100.uuid})
  MIG 3g.20gb     Device  0: (UUID: MIG-11111111-0000-0000-0000-000000000000)
  MIG 1g.5gb      Device  1: (UUID: MIG-22222222-0000-0000-0000-000000000000)
"""


@pytest.fixture(autouse=True)
def variable(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)

    def parse(text, order=None):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", text)
        if order:
            monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
        return GpuSelection.parse(None)

    return parse


def smi(arguments):
    if arguments == ["-L"]:
        return LISTING
    if "uuid" in arguments[0]:
        return "".join(f"{card.uuid}, 0000{card.bus.upper()}\n" for card in BY_BUS)
    return "".join(f"{card.name}, 535.104.05, {card.capability}\n" for card in BY_BUS)


def names(machines):
    return [machine.gpu for machine in machines]


@pytest.mark.parametrize(
    ("text", "devices"),
    [
        ("all", None),
        ("none", ()),
        ("0", ()),
        ("2", ("0", "1")),
        ('"device=2, 00,2"', ("2", "0")),
        ("device=2:1", ("2:1",)),
        (f"{L4.uuid},MIG-22", (L4.uuid, "MIG-22")),
    ],
)
def test_the_flag_wins_over_the_variable(variable, text, devices):
    variable("1")
    assert GpuSelection.parse(text) == GpuSelection(devices)


@pytest.mark.parametrize(
    "text", ["", "-1", "0,1", "device=", "device=0,,1", "device=T4", "²", "9999"]
)
def test_a_flag_that_chooses_nothing_is_refused(text):
    with pytest.raises(BadInputError, match="not a choice of GPUs"):
        GpuSelection.parse(text)


@pytest.mark.parametrize(
    ("text", "devices"),
    [
        ("", ()),
        ("-1", ()),
        ("NoDevFiles", ()),
        ("all", ()),
        ("1,1", ()),
        ("0, 2,-1,1", ("0", "2")),
        ("1gpu,00", ("1", "0")),
        ("GPU-bb,0,GPU-aa", ("GPU-bb",)),
        ("1," + "9" * 5000, ("1",)),
    ],
)
def test_the_variable_is_read_as_cuda_reads_it(variable, text, devices):
    selection = variable(text)
    assert (selection.devices, selection.is_none) == (devices, not devices)
    assert msgspec.json.decode(msgspec.json.encode(selection), type=GpuSelection) == selection


def test_what_a_process_needs_to_see_the_selected(variable):
    assert GpuSelection.parse(None).variables == {}
    assert GpuSelection.parse("none").variables["CUDA_VISIBLE_DEVICES"] == ""
    by_bus = {"CUDA_VISIBLE_DEVICES": "2,0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert GpuSelection.parse("device=2,0").variables == by_bus
    assert variable("2,0").variables == by_bus | {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}
    assert GpuSelection.parse("all").variables["CUDA_VISIBLE_DEVICES"].startswith("0,1,2,3,")
    with pytest.raises(BadInputError, match="MIG slice 0:1"):
        _ = GpuSelection.parse("device=0:1").variables


@pytest.mark.parametrize(
    ("text", "expected"),
    [("all", ["Tesla T4", "L4", "A100"]), ("none", []), ("device=2,GPU-A", ["A100", "Tesla T4"])],
)
def test_only_the_selected_are_targets(text, expected):
    assert names(query_machines(smi, GpuSelection.parse(text), matrix=load_matrix())) == expected


def test_a_missing_gpu_ends_the_variables_list_and_is_an_error_in_the_flag(variable):
    assert names(query_machines(smi, variable("1,7,0", "PCI_BUS_ID"), matrix=load_matrix())) == [
        "L4"
    ]
    with pytest.raises(BadInputError, match="no GPU 3") as caught:
        query_machines(smi, GpuSelection.parse("4"), matrix=load_matrix())
    assert L4.uuid in caught.value.hint
    assert (
        query_machines(lambda arguments: None, GpuSelection.parse("4"), matrix=load_matrix()) == []
    )


@pytest.mark.parametrize("text", ["device=2:1", "MIG-22"])
def test_a_mig_slice_is_found_on_its_gpu(text):
    (found,) = query_gpus(smi, GpuSelection.parse(text), matrix=load_matrix())
    assert (found.index, found.uuid[:6], found.bus) == ("2:1", "MIG-22", A100.bus)


def test_on_a_mixed_machine_cuda_says_which_gpu_is_first(blank_machine, monkeypatch, variable):
    root = fake_machine(blank_machine / "root")
    monkeypatch.setattr(kernel_module, "ROOT", root)
    monkeypatch.setenv("PATH", str(root / "usr/bin"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(root / "usr/lib64"))
    assert names(local_machines(variable("0"), matrix=load_matrix())) == ["A100"]
    # Where it cannot be asked, the newest generation is taken for the fastest.
    assert names(query_machines(smi, variable("0"), matrix=load_matrix())) == ["L4"]
    assert names(local_machines(variable("0", "PCI_BUS_ID"), matrix=load_matrix())) == ["Tesla T4"]
