"""The CPU half of MATLAB's workload under Octave, and the probe that needs no licence."""

import shutil
import subprocess
from pathlib import Path

import pytest

from envbuild import workloads
from tests.support.daemons import need

# Looked up before a test empties the PATH.
OCTAVE = shutil.which("octave-cli")
SOURCE = Path(workloads.__path__[0], "smoke.m").read_text()


def octave(call, source=SOURCE, before=""):
    need(OCTAVE, "Octave")
    Path("smoke.m").write_text(source)
    command = [OCTAVE, "--quiet", "--no-init-file", "--eval", f"{before} {call}"]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = [line.split() for line in done.stdout.splitlines()]
    return done, {words[1]: words[0] for words in lines if words[0] in ("passed", "failed")}


def test_the_quick_set_passes_on_the_cpu():
    done, statuses = octave("smoke")
    assert statuses == dict.fromkeys(["matmul", "conv", "train", "unet", "lenet"], "passed")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "All passed on the CPU.")


@pytest.mark.parametrize("spoilt", ["single(values) * 1.01", "single(values) * NaN"])
def test_wrong_numbers_fail(spoilt):
    done, statuses = octave("smoke", SOURCE.replace("= single(values);", f"= {spoilt};"))
    assert (done.returncode, set(statuses.values())) == (1, {"failed"})


def test_the_batch_is_halved_until_it_fits():
    start = "image = noise(17, [512 180 32]);"
    short = SOURCE.replace(start, f"if batch > 2, zeros(1e9, 1e9); end\n{start}")
    assert "a batch of 2; memory ran out at 4" in octave("smoke('cpu', 'slow')", short)[0].stdout


def test_a_gpu_that_is_asked_for_is_never_replaced_by_the_cpu():
    done, statuses = octave("smoke('gpu')")
    assert (done.returncode, statuses) == (1, {})


def test_the_release_is_read_without_starting_it(site, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/matlab").touch(0o755)
    (tmp_path / "VersionInfo.xml").write_text("<info><release>R2024b</release></info>")
    plan = {"frameworks": {"matlab": []}}
    answers = site.answers(plan, PATH=tmp_path / "bin")
    assert answers["matlab import"]["facts"]["version"] == "R2024b"
    assert "MLM_LICENSE_FILE is not set" in answers["matlab smoke"]["detail"]
    assert "no matlab on the PATH" in site.answers(plan)["matlab import"]["detail"]
