import pytest

from envbuild.bundles.failure import find_error, summarize_result
from envbuild.bundles.failure_comparison import is_same_failure, is_same_output, is_similar_failure
from envbuild.bundles.record import CommandResult

NOISE = "2020-01-02 03:04:05.6: E cuda_driver.cc:351] failed call to cuInit: UNKNOWN ERROR\n"
TRACE = 'Traceback (most recent call last):\n  File "/work/a.py", line 3, in <module>\n    {}\n'


@pytest.mark.parametrize(
    ("output", "error"),
    [
        (TRACE.format("f()") + "KeyError: 'a'\nSee the docs.\n", "KeyError: 'a'"),
        (TRACE.format("f()") + "pkg.Refused: no\n", "pkg.Refused: no"),
        (TRACE.format("assert x\n    ^^^^") + "AssertionError\n", "AssertionError: at assert x"),
        (TRACE.format("f()") + "OSError: a\n\n" + TRACE.format("g()") + "Boom: b\n", "Boom: b"),
        ("\x1b[1;35mValueError\x1b[0m: \x1b[35mbad\x1b[0m\r\n", "ValueError: bad"),
        ("[rank1]: ValueError: bad\ntorch.errors.ChildFailedError: \n====\n", "ValueError: bad"),
        (
            "a\nE   assert 1 == 2\nE    + where\nb\nE   KeyError: 3\n"
            "FAILED t.py::b - Key...\nFAILED t.py::a\n== 2 failed in 0.1s ==\n",
            "assert 1 == 2; KeyError: 3 [t.py::a, t.py::b]",
        ),
        (
            "FAIL: test_a (m.T)\nAssertionError: 1\nFAILED (failures=1)",
            "AssertionError: 1 [test_a]",
        ),
        (
            "AssertionError: \n\nArrays are not equal\n x: 1\n",
            "AssertionError: Arrays are not equal",
        ),
        (NOISE + "wrong result 3\n", "wrong result 3"),
        ("[The start is left out.]\n", None),
        (
            "ValueError: bad\nException ignored in: <f>\n"
            + TRACE.format("x")
            + "TypeError: late\n",
            "ValueError: bad",
        ),
        (
            "a.cu(3): error: no such name\nmake: leaving\n",
            "a.cu(3): error: no such name ... make: leaving",
        ),
        ("  what():  CUDA error: 700\nAborted (core dumped)\n", "what():  CUDA error: 700"),
        ("step 1\nwrong sum\n", "wrong sum"),
        ("Segmentation fault\n", None),
        ("", None),
    ],
)
def test_the_error_in_an_output(output, error):
    assert find_error(output) == error


@pytest.mark.parametrize(
    ("sender", "here"),
    [
        ("E: <a object at 0x7f3a2b1c9d00>", "E: <a object at 0x55d0c0ffee10>"),
        ("E: no file '/home/user/a/b.npy'", "E: no file '/tmp/tmpx81ka0/b.npy'"),
        ("E: at 2026-01-02 03:04:05.678 it broke", "E: at 2027-11-12T13:14:15Z it broke"),
        ("E: at Mon Jan  5 03:04:05 2026", "E: at Tue Feb 16 13:14:15 2026"),
        ("E: at 1767225600.25 after 1.52s", "E: at 1799999999.5 after 30 ms"),
        ("E: worker (pid 812) died", "E: worker (pid 9) died"),
        ("E: tried to allocate 2.00 GiB on GPU 0", "E: tried to allocate 512.00 MiB on GPU 3"),
        ("E: check at ../aten/src/x.cpp:12", "E: check at /pytorch/aten/src/x.cpp:14"),
        ("E: has no 'float'", "E: has no 'float'. Did you mean: 'cfloat'?"),
        ("E: no '/tmp/run_abcdefgh.npy', 'out/17.log'", "E: no '/tmp/run_x.npy', 'out/4.log'"),
        ("E: <user> may not use ****", "E: alice may not use this"),
    ],
)
def test_what_is_incidental_makes_no_other_failure(sender, here):
    assert is_same_failure(CommandResult(1, sender), CommandResult(1, here))


@pytest.mark.parametrize(
    ("sender", "here"),
    [
        ("ValueError: bad", "TypeError: bad"),
        ("E: CUDA error 35", "E: CUDA error 100"),
        ("E: status 0x1", "E: status 0x2"),
        ("E: shapes (2,3) and (4,5)", "E: shapes (2,3) and (3,9)"),
        ("E: no kernel for sm_61", "E: no kernel for sm_120"),
        ("E: libcudnn.so.8 is absent", "E: libcublas.so.11 is absent"),
        ("E: has no 'float'", "E: has no 'int'"),
        ("E: <user> may not", "E: alice may"),
        ("E: bad", None),
        ("E: got 0.5239273905386861", "E: got 0.1748725547057004"),
        ("E: no file 'data/train.csv'", "E: no file '/usr/local/cuda/bin/nvcc'"),
        ("E: /opt/lib/libcudnn.so.8: bad", "E: /opt/lib/libcublas.so.11: bad"),
        ("E: ******** a", "E: **** more **** a"),
    ],
)
def test_another_error_is_another_failure(sender, here):
    assert not is_same_failure(CommandResult(1, sender), CommandResult(1, here))


def test_exit_codes_crashes_and_hangs():
    assert not is_same_failure(CommandResult(1, "E: a"), CommandResult(2, "E: a"))
    assert is_same_failure(summarize_result(139, "step 10\n"), summarize_result(139, "step 12\n"))
    assert is_same_failure(
        summarize_result(139, NOISE + "error 0.29\n"), summarize_result(139, "error 0.33\n")
    )
    assert not is_same_failure(
        summarize_result(255, "loss is NaN\n"), summarize_result(255, "No GPU found\n")
    )
    assert not is_same_failure(
        summarize_result(2, "OSError: a\nwrong\n"), summarize_result(2, "OSError: a\nno GPU\n")
    )
    assert not is_same_failure(
        summarize_result(134, "what(): a\n"), summarize_result(134, "what(): b\n")
    )
    assert is_same_failure(summarize_result(None, "step 10\n"), summarize_result(None, "step 99\n"))
    assert not is_same_failure(summarize_result(None, ""), summarize_result(124, ""))


def test_the_output_of_a_command_that_did_not_fail():
    bar = "\r 50%|#  | 1/2 [00:00<?, ?it/s]\r100%|##| 2/2 [00:{}<00:00, {}it/s]\nsum 3\n"
    assert is_same_output(bar.format("01", 9.1), bar.format("07", 31.25)[30:])
    assert not is_same_output("****\nsum 3\n", "****\nmore\nsum 3\n")


def test_releases_may_word_one_error_differently():
    old = CommandResult(1, "AttributeError: module 'numpy' has no attribute 'float'")
    assert is_similar_failure(old, CommandResult(1, f"{old.error}. It was deprecated long ago."))
    assert is_similar_failure(
        old, CommandResult(1, "AttributeError: module 'numpy' has no such attribute 'float'")
    )
    assert not is_similar_failure(
        old, CommandResult(1, "AttributeError: module 'numpy' has no attribute 'bool8'")
    )
    assert not is_similar_failure(
        old, CommandResult(1, "ImportError: module 'numpy' has no attribute 'float'")
    )
