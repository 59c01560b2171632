from pathlib import Path

import pytest

from envbuild.image.build_log import BuildLog
from envbuild.image.render_context import render
from envbuild.util.progress import Progress

STEP = "RUN --mount=type=bind,source=layers/{},target=/opt/envbuild-layer sh wheels.sh"


class Heard(Progress):
    def __init__(self):
        self.events = []

    def step(self, title):
        self.events.append(title)

    def downloaded(self, name, done, total):
        self.events.append((name, done, total))


def buildkit(*lines):
    return [
        f"#7 [stage-2 3/9] {STEP.format('cuda')}",
        "#7 CACHED",
        f"#8 [stage-2 5/9] {STEP.format('framework')}",
        *(f"#8 1.25 {line}" for line in lines),
    ]


def podman(*lines):
    return [
        f"[3/3] STEP 3/9: {STEP.format('cuda')}",
        "--> Using cache 0123abcd",
        f"[3/3] STEP 5/9: {STEP.format('framework')}",
        *lines,
    ]


def read(lock, lines):
    progress = Heard()
    log = BuildLog(render(lock), [], progress)
    for line in lines:
        log.read_line(line + "\n")
    return log, progress.events


@pytest.mark.parametrize("engine", [buildkit, podman])
def test_steps_that_work_are_shown_with_their_downloads(sample_lock, engine):
    sizes = {wheel.name: wheel.size for wheel in sample_lock.files_in_layer("framework")}
    _, events = read(sample_lock, engine("Downloading torch (1GiB)", " Downloaded torch"))
    assert events == ["Building: Framework", ("torch", sizes["torch"], sum(sizes.values()))]


@pytest.mark.parametrize("engine", [buildkit, podman])
@pytest.mark.parametrize(
    ("line", "code", "advice"),
    [
        ("error: No space left on device (os error 28)", 3, "disk"),
        ("Hash mismatch for `torch===2.7.1`", 1, "--upgrade"),
        ("error: Failed to fetch: `http://127.0.0.1:1/torch/`", 3, "network"),
        ("error: No solution found when resolving dependencies", 3, "--find-links"),
        ("E: Unable to locate package gti", 2, "--apt"),
        ("Segmentation fault", 1, "The full log is build.log"),
    ],
)
def test_a_failure_names_its_step_and_shows_its_last_lines(sample_lock, engine, line, code, advice):
    log, _ = read(sample_lock, engine(*(f"line {n}" for n in range(50)), line))
    error = log.explain_failure(Path("build.log"))
    assert error.message.startswith("The build failed at: Framework\n")
    assert error.message.endswith(f"  line 49\n  {line}")
    assert "line 10\n" not in error.message
    assert (error.exit_code, advice in error.hint) == (code, True)


@pytest.mark.parametrize(
    "line", ["#9 exporting to image", "COMMIT a:1", "[3/3] COMMIT a:1", "[12/12] COMMIT a:1"]
)
def test_saving_the_image_is_shown(sample_lock, line):
    assert read(sample_lock, [line])[1] == ["Saving the image"]


def test_a_failure_is_explained_though_podman_went_on_with_another_stage(sample_lock):
    download = "RUN --mount=type=bind,source=layers/framework,target=/l     sh /i/download.sh /d"
    lines = [
        f"[8/9] STEP 2/2: {download}",
        "error: Failed to fetch http://127.0.0.1:1/torch.whl: 401 Unauthorized",
        "[7/9] STEP 1/5: FROM 0123abcd AS stack",
        f"[7/9] STEP 2/5: {STEP.format('cuda')}",
        f'Error: building at STEP "{" ".join(download.split())}": exit status 1',
    ]
    error = read(sample_lock, lines)[0].explain_failure(Path("build.log"))
    assert error.message == f"The build failed at: Framework\n  {lines[1]}"
    assert (error.exit_code, "login" in error.hint) == (3, True)


def test_a_download_beside_another_step_is_shown_once(sample_lock):
    download = "RUN --mount=type=bind,source=layers/framework,target=/l sh /i/download.sh /d"
    lines = [f"#7 [stack 3/9] {STEP.format('cuda')}", f"#8 [download-framework 2/2] {download}"]
    lines += ["#8 0.1 Downloading", "#7 0.2 Resolved", "#8 0.3 Downloaded torch", "#7 0.4 Done"]
    _, events = read(sample_lock, lines)
    assert events[:2] == ["Downloading: Framework", "Building: CUDA libraries"]
    assert [event[0] for event in events[2:]] == ["torch"]


def test_downloads_side_by_side_have_one_total_that_is_never_passed(sample_lock):
    download = "RUN --mount=type=bind,source=layers/{},target=/l sh /i/download.sh /d"
    files = {7: sample_lock.files_in_layer("cuda"), 8: sample_lock.files_in_layer("framework")}
    lines = [f"#7 {download.format('cuda')}", f"#8 {download.format('framework')}"]
    lines += [f"#{step} 0.1 Downloading {len(files[step])} files" for step in files]
    lines += 2 * [f"#{step} 0.2 Downloaded {each.name}" for step in files for each in files[step]]
    counts = [event[1:] for event in read(sample_lock, lines)[1] if isinstance(event, tuple)]
    total = sum(each.size for step in files for each in files[step])
    assert counts == sorted(counts)
    assert {each[1] for each in counts} == {total} == {counts[-1][0]}


def test_a_step_that_podman_runs_after_later_stages_keeps_its_title(sample_lock):
    lines = [
        "[6/9] STEP 3/3: RUN sh /opt/envbuild-installers/system.sh --downloaded",
        f"[7/9] STEP 2/2: {STEP.format('framework')}",
        "--> 0123abcd",
        "Setting up g++ (4:12.2.0-3) ...",
    ]
    assert read(sample_lock, lines)[1] == ["Building: System packages"]
