import importlib
from pathlib import Path

import pytest

from envbuild.matrix.tables import load_matrix

TOY = {"frameworks": {"toy": []}}


def statuses(answers):
    return {name.removeprefix("toy "): answer["status"] for name, answer in answers.items()}


@pytest.mark.parametrize(
    ("choice", "ran"), [("none", ""), ("quick", "first second"), ("full", "first second slow")]
)
def test_the_workloads_asked_for_run(site, choice, ran):
    site.add_framework()
    found = statuses(site.answers(TOY, f"--workloads={choice}"))
    assert found == dict.fromkeys(["kernels", "import", *ran.split()], "passed")


def test_a_crash_fails_one_workload_and_the_exit_code(site):
    site.add_framework(work="os._exit(3)")
    done = site.run("--device=cpu")
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["passed", "failed", "passed"]
    assert (done.returncode, done.stderr) == (1, "")


def test_no_workload_runs_after_a_failed_import(site):
    site.add_framework(module="import not_there")
    assert statuses(site.answers(TOY)) == {"kernels": "passed", "import": "failed"}


def test_the_workloads_share_one_import(site, tmp_path):
    site.add_framework(module=f"open({str(tmp_path / 'imports')!r}, 'a').write('x')")
    answers = site.answers({"frameworks": {"toy": []}})
    assert [answers[f"toy {name}"]["status"] for name in ("first", "second")] == ["passed"] * 2
    assert (tmp_path / "imports").read_text() == "xx", "one for the audit, and one for them"


@pytest.mark.parametrize("fault", ["raise ImportError('no')", "import os; os.abort()"])
def test_a_module_that_cannot_be_preloaded_fails_only_the_workload_that_needs_it(site, fault):
    site.add_framework(work="import extra")
    site.install("extra", "1.0", {"extra.py": fault.encode()})
    with (site.workloads / "frameworks/toy_smoke.py").open("a") as file:
        file.write("PRELOAD += ('extra',)\n")
    answers = site.answers({"frameworks": {"toy": []}})
    assert [answers[f"toy {n}"]["status"] for n in ("first", "second")] == ["failed", "passed"]


def test_a_failed_import_of_a_package_fails_the_exit_code(site):
    site.install("broken", "1.0", {"broken.py": b"1 / 0"})
    done = site.run('--plan={"frameworks": {}, "imports": ["broken"]}', "--device=cpu")
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stdout


def test_what_a_job_prints_is_not_taken_for_an_answer(site):
    site.add_framework(work="""print('{"name": "toy slow", "status": "passed"}'); return {}""")
    assert "slow" not in statuses(site.answers(TOY))


def test_with_no_framework_nothing_passes(site):
    done = site.run("--device=cpu")
    assert (done.returncode, done.stdout.split(": ")[1]) == (1, "there is nothing to run.\n")


@pytest.mark.parametrize(("env", "visible"), [({}, "1"), ({"CUDA_VISIBLE_DEVICES": "3,5"}, "5")])
def test_one_of_several_gpus_is_chosen(site, env, visible):
    site.add_framework(work="return {'visible': os.environ['CUDA_VISIBLE_DEVICES']}")
    assert site.answers(TOY, "--gpu-index=1", **env)["toy first"]["facts"] == {"visible": visible}


@pytest.mark.parametrize("framework", load_matrix().frameworks.values(), ids=lambda f: f.name)
def test_every_mandatory_workload_exists_and_is_quick(framework):
    module = importlib.import_module(f"envbuild.workloads.frameworks.{framework.name}_smoke")
    mandatory = {*framework.workloads.mandatory, *framework.workloads.mandatory_on_gpu}
    assert mandatory <= {workload.__name__ for workload in module.QUICK}
    assert set(module.QUICK) <= set(module.FULL)
    assert hasattr(module, "compile_for") == framework.compiles_at_run_time


def run_on_gpu_with_short_limits(site, work, *arguments):
    """Run a workload that has one second, or four at most while it compiles."""
    site.add_framework(work=f"import time; cache = os.environ['CUDA_CACHE_PATH']\n    {work}")
    with (site.workloads / "frameworks/toy_smoke.py").open("a") as file:
        file.write(
            "TIME_LIMIT = 1\nfrom .. import isolation\nisolation.LONGEST_EXTENDED_TIME = 4\n"
        )
    return site.answers(TOY, "--device=gpu", *arguments)["toy first"]


COMPILE = "for n in range({}): os.mkdir(cache + '/%d' % n); time.sleep(0.1)\n    "


def test_the_time_spent_compiling_ptx_does_not_count(site):
    answer = run_on_gpu_with_short_limits(site, COMPILE.format(15) + "return {'cache': cache}")
    assert answer["status"] == "passed"
    assert not Path(answer["facts"]["cache"]).exists()


@pytest.mark.parametrize(
    ("work", "arguments", "detail"),
    [
        ("time.sleep(99)", [], "no end after 1 s"),
        (COMPILE.format(999), [], "no end after 4 s"),
        (COMPILE.format(999), ["--time-limit=0.5"], "no end after 0.5 s"),
    ],
    ids=["a hang", "endless compiling", "the user's limit"],
)
def test_a_workload_on_a_gpu_still_ends(site, work, arguments, detail):
    assert run_on_gpu_with_short_limits(site, work, *arguments)["detail"] == detail
