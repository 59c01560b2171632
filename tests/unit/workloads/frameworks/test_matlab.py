"""The CPU half of MATLAB's workload under Octave, and the probe that needs no licence."""

import shutil
import subprocess
from pathlib import Path

import pytest

from envbuild import workloads
from tests.support.daemons import need
from tests.support.marks import large

# Looked up before a test empties the PATH.
OCTAVE = shutil.which("octave-cli")
SOURCE = Path(workloads.__path__[0], "smoke.m").read_text()


def edited(source, old, new):
    assert source.count(old) == 1, old
    return source.replace(old, new)


def with_small_images(source):
    """Shrink U-Net's images and LeNet's batch, which take nearly all of the time."""
    source = edited(source, "[512 512 1 2]", "[32 32 1 2]")
    return edited(source, "[28 28 1 100]", "[28 28 1 4]")


def octave(call, source=SOURCE):
    need(OCTAVE, "Octave")
    Path("smoke.m").write_text(source)
    command = [OCTAVE, "--quiet", "--no-init-file", "--eval", call]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = [line.split() for line in done.stdout.splitlines()]
    return done, {words[1]: words[0] for words in lines if words[0] in ("passed", "failed")}


@pytest.mark.parametrize(
    "resize",
    [pytest.param(with_small_images, id="small"), pytest.param(str, id="full size", marks=large)],
)
def test_the_quick_set_passes_on_the_cpu(resize):
    done, statuses = octave("smoke", resize(SOURCE))
    assert statuses == dict.fromkeys(["matmul", "conv", "train", "unet", "lenet"], "passed")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "All passed on the CPU.")


@pytest.mark.parametrize("spoilt", ["single(values) * 1.01", "single(values) * NaN"])
def test_wrong_numbers_fail(spoilt):
    source = edited(with_small_images(SOURCE), "= single(values);", f"= {spoilt};")
    done, statuses = octave("smoke", source)
    assert (done.returncode, set(statuses.values())) == (1, {"failed"})


def test_the_batch_is_halved_until_it_fits():
    start = "image = random_array(17, [512 180 32]);"
    small_start = "image = random_array(17, [16 8 32]);"
    short = edited(SOURCE, start, f"if batch > 2, zeros(1e9, 1e9); end\n{small_start}")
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
