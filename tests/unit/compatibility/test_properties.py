"""What holds for every request and every target."""

from hypothesis import given, settings
from hypothesis import strategies as st

from envbuild.compatibility import rules
from envbuild.compatibility.resolver import list_candidates, resolve
from envbuild.matrix.tables import load_matrix, load_shipped_matrix
from envbuild.matrix.versions import is_in_range, is_in_series, satisfies_specifier
from envbuild.model.request import Request
from envbuild.model.stack import find_stack_parts
from envbuild.model.target import Target
from envbuild.nvidia import forward_compatibility

MATRIX = load_shipped_matrix()

SETTINGS = settings(max_examples=80, deadline=None, database=None, derandomize=True)


def maybe(*values):
    return st.one_of(st.none(), st.none(), st.sampled_from(values))


FRAMEWORKS = load_matrix().frameworks.values()
NAMES = st.sampled_from([framework.name for framework in FRAMEWORKS])
PINS = st.sampled_from(sorted({f"{f.name}=={b.version}" for f in FRAMEWORKS for b in f.builds}))
ODD = st.sampled_from(
    [
        *("torch>=2.8", "torch<2", "torch===x", "torch==2.8.0+cu126", "jax[cuda12]"),
        *("torchaudio==2.5.1", "torchvision<0.16", "torch==2.4.1;python_version<'3.10'"),
        *("cupy-cuda13x", "numpy>=2", "numpy==2.*;python_version>'3.9'", "tensorflow-gpu<2"),
    ]
)
GPUS = st.sampled_from(["K40c", "K80", "M60", "P4", "V100", "T4", "A100", "4090", "H100", "5090"])
REQUESTS = st.builds(
    Request.parse,
    st.lists(NAMES | PINS | ODD, min_size=1, max_size=2),
    python=maybe("2", "3.7", "3.9", "3.12"),
    cuda=maybe("8", "10.1", "11", "12.2", "12.6", "13"),
    cudnn=maybe("7", "8", "9.5"),
    as_of=maybe("2018-01-01", "2021-06-01", "2025-01-01"),
    cuda_compat=st.booleans(),
)
TARGETS = st.builds(
    Target.parse,
    st.lists(GPUS, max_size=2),
    maybe("390", "440", "470", "535.104.05", "566.36", "580", "610"),
)


@SETTINGS
@given(request=REQUESTS, target=TARGETS, vendor=st.booleans())
def test_a_stack_satisfies_the_request_and_every_rule(request, target, vendor):
    found = resolve(request, target, vendor=vendor)
    assert bool(found.problems) != found.compatible
    if not (stack := found.stack) or not stack.frameworks:
        return
    best = next(list_candidates(request, target, vendor=vendor, matrix=MATRIX))
    assert set(map(id, (b for _, b in best.parts))) <= set(
        map(id, (b for _, b in find_stack_parts(stack, MATRIX)))
    )
    assert is_in_series(stack.python, request.python)
    assert is_in_series(stack.cuda, request.cuda)
    assert request.cudnn is None or is_in_series(stack.cudnn, request.cudnn)
    for framework, build in best.parts:
        assert is_in_range(stack.python, build.python)
        same_major = is_in_series(stack.cuda, build.cuda[0].partition(".")[0])
        assert is_in_range(stack.cuda, build.cuda) or (
            same_major and is_in_series(request.cuda, stack.cuda)
        )
        assert vendor or build.index == "default"
        assert request.as_of is None or build.released <= request.as_of
        assert build.cudnn is None or is_in_series(stack.cudnn, build.cudnn)
        if build.cudnn_range and not framework.cudnn_optional and not best.needs_base:
            assert satisfies_specifier(best.cudnn, build.cudnn_range)
    assert request.cuda_compat or best.compat is None
    machines = forward_compatibility.with_compat_driver(target.machines, best.compat)
    assert not rules.judge_stack(best.parts, stack.cuda, stack.cudnn, machines, MATRIX).problems


@SETTINGS
@given(request=REQUESTS, target=TARGETS, vendor=st.booleans())
def test_every_alternative_resolves_to_itself_and_can_be_built(request, target, vendor):
    for stack in resolve(request, target, vendor=vendor).alternatives:
        exact = [f"{name}=={release}" for name, release in stack.frameworks.items()]
        pinned = Request.parse(exact, python=stack.python, cuda=stack.cuda, cudnn=stack.cudnn)
        again = resolve(pinned, target, vendor=vendor)
        assert (again.stack, again.needs_base) == (stack, False)


BRANCHES = st.sampled_from([str(row.branch) for row in load_matrix().drivers])


@SETTINGS
@given(name=NAMES, gpu=GPUS, drivers=st.lists(BRANCHES, min_size=2, max_size=2, unique=True))
def test_a_newer_driver_loses_no_stack_unless_it_drops_the_gpu(name, gpu, drivers):
    def stacks(target):
        return {
            (str(c.stack()), c.pythons)
            for c in list_candidates(Request.parse([name]), target, matrix=MATRIX)
        }

    older, newer = (Target.parse([gpu], driver) for driver in sorted(drivers))
    last = load_matrix().architectures[newer.capabilities[0]].last_driver
    if last and int(max(drivers)) > last:
        assert stacks(newer) == set()
    else:
        assert stacks(older) <= stacks(newer)
