import json
import shlex
from pathlib import Path

import pytest

from envbuild.certification.plan.build_matrix import CellSettings, create_plan
from envbuild.compatibility.resolver import resolve
from envbuild.matrix.tables import load_matrix
from envbuild.model.target import Target
from envbuild.projects.project_file import read_project

ROOT = Path(__file__).parents[4]


def groups(vendor=False):
    return create_plan(
        read_project(Path("envbuild.toml"), load_matrix()),
        CellSettings(),
        vendor_allowed=vendor,
        matrix=load_matrix(),
    ).groups


def test_the_example_has_six_images_and_no_cell_on_pascal(cli):
    reply = cli("certify", ROOT / "examples/torch-matrix", "--dry-run", "--json")
    found = reply.json["cells"]
    assert (reply.code, len(found)) == (0, 18)
    assert found[0]["id"] == "torch2.8-cuda12.8-py3.11-t4"
    refused = [cell for cell in found if cell["status"] == "incompatible"]
    assert [cell["id"].rpartition("-")[2] for cell in refused] == ["gtx1080ti"] * 6
    assert all("no kernels for the GeForce GTX 1080 Ti" in cell["reason"] for cell in refused)
    assert {(cell["cause"], cell["stack"]) for cell in refused} == {("arch-unsupported", None)}
    assert "images: 6" in cli("certify", ROOT / "examples/torch-matrix", "--dry-run").out
    assert list(Path().iterdir()) == []


def test_an_id_depends_on_nothing_but_its_own_values(cells):
    small = cells('[matrix]\ntorch = "2.8"\npython = 3.10', targets=["T4"])
    large = cells(
        '[matrix]\nPython = ["3.12", "py310"]\ntorch = ["2.9", "v2.8.x", "2.8"]',
        targets=["H100", "t4"],
    )
    assert len(large) == 8
    assert small == {"torch2.8-py3.10-t4": large["torch2.8-py3.10-t4"]}


def test_odd_values_give_short_ids_that_differ(cells):
    values = [">=2", "<2", "2", "latest", "2.0rc1", "1.0+Local", "1.0.0.*", "1.0.0"]
    found = cells(f"[matrix]\n{'x' * 90} = {json.dumps(values)}\nh5 = ['1', '2']")
    assert len(found) == 16
    assert max(map(len, found)) <= 64
    assert [group.request.requirements[1][90:] for group in groups()[:8]] == [
        *(">=2", "<2", "==2.*", "", "==2.0rc1", "==1.0+Local", "==1.0.0.*", "==1.0.0")
    ]


def test_a_series_means_its_newest_release_whatever_the_oldest_gpu_needs(cells):
    found = cells('as-of = "2025-12-31"\n[matrix]\ntorch = "2"', targets=["H100", "GTX 1080 Ti"])
    assert found["torch2-h100"]["stack"]["frameworks"] == {"torch": "2.9.1"}
    assert found["torch2-gtx1080ti"]["status"] == "incompatible"


def test_an_axis_replaces_the_files_own_version_and_keeps_its_extras(cells):
    start = 'requires = ["pytorch==2.5.1", "dask[array]<2", "six"]\npython = "3.9"\n'
    [cell] = cells(start + '[matrix]\ntorch = "2.8"\ndask = "2025.1"\npython = "3.12"').values()
    assert (cell["stack"]["frameworks"], cell["stack"]["python"]) == ({"torch": "2.8.0"}, "3.12")
    assert {"dask==2025.1.*", "dask[array]", "six"} <= set(groups()[0].request.requirements)


def test_exclude_takes_any_part_of_a_combination(cells):
    text = '[matrix]\nsix = [1, 2, 3]\npython = ["3.11", "3.12"]\n'
    text += 'exclude = [{ six = 1, Python = 3.11 }, { six = "3" }]'
    assert list(cells(text)) == ["six1-py3.12", "six2-py3.11", "six2-py3.12"]


def test_targets_share_an_image_unless_no_stack_serves_them_all(cells):
    cells('[matrix]\ntorch = "2.8"', targets=["T4", "GTX 1080 Ti", "RTX 5090"])
    found = groups(vendor=True)
    assert [[cell.id for cell in group.cells] for group in found] == [
        ["torch2.8-t4", "torch2.8-gtx1080ti"],
        ["torch2.8-rtx5090"],
    ]
    assert [{cell.stack.cuda for cell in group.cells} for group in found] == [{"12.6"}, {"12.8"}]


def test_a_cell_is_incompatible_exactly_where_resolve_refuses(cells):
    text = (
        '[matrix]\ntorch = ["1.13.1", "2.7.1", "2.9.1"]\npython = ["3.8", "3.13"]\ncuda = [11, 12]'
    )
    text += '\n[[targets]]\ngpu = "A100"\ndriver = "470"'
    found = cells(text, targets=["K80", "RTX 5090"]).values()
    matrix = load_matrix()
    for cell in found:
        torch, cuda, python = (part.split()[1] for part in cell["row"].split(", "))
        request = groups()[0].request.parse([f"torch=={torch}"], python=python, cuda=cuda)
        target = Target.parse([cell["target"]["gpu"]], cell["target"]["driver"], matrix=matrix)
        problems = resolve(request, target, vendor=False, matrix=matrix).problems
        assert cell["reason"] == (" ".join(problem.message for problem in problems) or None)
    assert {cell["status"] for cell in found} == {"planned", "incompatible"}


@pytest.mark.parametrize(
    ("targets", "code"),
    [
        ('gpu = "T4"\n[[targets]]\ngpu = "K80"', 0),
        ('gpu = "T4"\n[[targets]]\ngpu = "K80"\nrequired = true', 1),
        ('gpu = "K80"', 1),
    ],
)
def test_an_incompatible_cell_fails_the_run_if_required_or_if_none_can_run(plan, targets, code):
    assert plan(f'[matrix]\ntorch = "2.8"\n[[targets]]\n{targets}').code == code


def test_a_run_with_nothing_to_build_needs_no_engine_and_writes_its_reports(plan, cli, shelf):
    plan('[matrix]\ntorch = "2.8"', targets=["K80"])
    reply = cli("certify", "--engine", "docker", "-o", "out")
    assert (reply.code, "No cell of the plan can run" in reply.err) == (1, True)
    assert "no kernels" in Path("out/junit.xml").read_text()
    assert cli("report", "out", "--json").json["cells"][0]["status"] == "incompatible"


def test_a_value_that_never_runs_is_pointed_out(plan):
    reply = plan('[matrix]\ntorch = ["2.8", "2.88"]')
    assert (reply.code, reply.err) == (
        0,
        "warning: matrix.torch: no cell with torch 2.88 can run.\n",
    )


@pytest.mark.parametrize(
    ("matrix", "said"),
    [
        ("", "names nothing to certify"),
        ("torch = []", "matrix.torch is empty"),
        ("torch = [true]", "matrix.torch: Each value"),
        ('torch = [["2.8"]]', "matrix.torch: Each value"),
        ('torch = ["two"]', "matrix.torch: 'two' is not a version"),
        ('six = ["1 @ https://x.example/six.whl"]', "matrix.six: "),
        ("six = [\"1; os_name == 'nt'\"]", "matrix.six: "),
        ('python = ["three"]', "matrix.python: 'three' is not a Python version"),
        ('pyhton = ["3.12"]', "Did you mean python?"),
        ('python-version = ["3.12"]', "Did you mean python?"),
        ('troch = ["2.8"]', "Did you mean torch?"),
        ('gpu = ["T4"]', "[[targets]]"),
        ('"a b" = ["1"]', "Unknown key 'a b'"),
        ('torch = "2.8"\npytorch = "2.9"', "matrix.pytorch is given twice"),
        ('ruamel.yaml = ["0.18"]', "in quotes"),
        ("six = 1\nexlude = [{ six = 1 }]", "Did you mean exclude?"),
        ('six = 1\nexclude = ["six"]', "matrix.exclude must be"),
        ("six = 1\nexclude = [{}]", "matrix.exclude must be"),
        ("six = 1\nexclude = [{ sixx = 1 }]", "Did you mean six?"),
        ("six = [1, 2]\nexclude = [{ six = 3 }]", "matrix.exclude.six: '3' is not among"),
        ("six = 1\nexclude = [{ six = 1 }]", "leaves no cell"),
    ],
)
def test_a_mistake_is_reported_with_its_key(plan, matrix, said):
    reply = plan(f"[matrix]\n{matrix}")
    assert reply.code == 2
    assert reply.json["error"]["message"].startswith("envbuild.toml: ")
    assert said in " ".join(filter(None, reply.json["error"].values()))


def test_an_axis_does_not_swap_a_wheel_for_the_indexs_package(plan):
    reply = plan('requires = "dist/mine-1-py3-none-any.whl"\n[matrix]\nmine = [1, 2]')
    assert (reply.code, "matrix.mine: requires names one file" in reply.err) == (2, True)


def test_packages_with_names_like_an_axis_are_no_mistake(cells):
    assert len(cells('[matrix]\ncython = ["3.0", "3.1"]\nipython = "8"\ncudf = "25.2"')) == 2


def test_an_axis_that_is_no_package_is_refused_before_an_engine_is_sought(plan, cli, shelf):
    plan('[matrix]\nnumpy = "1"\nnumpi = "1"')
    reply = cli("certify", "--engine", "docker")
    assert (reply.code, "matrix.numpi: no index" in reply.err) == (2, True)


@pytest.mark.parametrize(("axes", "targets", "count"), [(4, 2, "20,000"), (40, 1, "far too many")])
def test_a_plan_past_the_limit_is_refused(plan, axes, targets, count):
    matrix = "".join(f"package-{n} = {list(range(10))}\n" for n in range(axes))
    reply = plan(f"[matrix]\n{matrix}", targets=["T4", "H100"][:targets])
    assert (reply.code, f"{count} cells, and the limit is 10,000" in reply.err) == (2, True)


def test_a_cells_command_plans_that_cell_and_holds_no_password(cells, cli):
    flags = ("--gpu", "A100", "--driver", "535", "--require", "audited", "--workloads", "full")
    index = ("--extra-index-url", "https://me:hunter2hunter2@mirror.example/simple")
    cell = cells('[matrix]\ntorch = ["2.8", "2.9"]', *flags, *index)["torch2.9-a100-535"]
    assert "hunter2" not in cell["command"]
    again = cli(*shlex.split(cell["command"])[1:], "--dry-run", "--json")
    assert again.json["cells"] == [cell]


def test_an_image_takes_the_place_of_the_matrix(cells, cli):
    found = cells('[matrix]\ntorch = "2.8"', "--image", "team/app:1", targets=["T4", "K80"])
    assert {name: cell["status"] for name, cell in found.items()} == {
        "image-t4": "planned",
        "image-k80": "planned",
    }
    Path("envbuild.toml").unlink()
    assert "image-a10 " in cli("certify", "--image", "app", "--gpu", "A10", "--dry-run").out


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--shard", "0/2"], "counts from 1"),
        (["--shard", "3/2"], "counts from 1"),
        (["--shard", ""], "counts from 1"),
        (["--cell", "six9"], "Did you mean six1"),
        (["--jobs", "0"], "--jobs"),
        (["--min-free", "20"], "20GB"),
        (["--image", "a b"], "not an image name"),
        (["--ignore-lock"], "go with --image"),
        (["absent.toml"], "Cannot read absent.toml"),
    ],
)
def test_a_wrong_flag_is_named(plan, flags, said):
    reply = plan("[matrix]\nsix = 1", *flags)
    assert (reply.code, said in reply.err) == (2, True)


def test_a_gpu_package_is_an_axis_like_a_framework(cells):
    found = cells('[matrix]\nvllm = ["0.9", "0.1.4"]', targets=["A100", "GTX 1080 Ti"])
    stack = found["vllm0.9-a100"]["stack"]
    assert (stack["packages"]["vllm"], stack["frameworks"]) == ("0.9.2", {"torch": "2.7.0"})
    assert found["vllm0.9-gtx1080ti"]["cause"] == "arch-unsupported"
    # The matrix does not know this release, so its wheel decides when it is locked.
    assert found["vllm0.1.4-a100"]["status"] == "planned"
