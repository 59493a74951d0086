"""The runner of `make gpu-check` schedules, stops and reports small stand-in sections."""

import signal
import sys
import time

import psutil
import pytest

from benchmarks import processes
from benchmarks.gpu_check import sections
from benchmarks.gpu_check.__main__ import FIGURES, REPORT, check
from benchmarks.gpu_check.running import Section

AMPLE_SECONDS = 120
DEAF_PARENT = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
print(os.getpid(), subprocess.Popen(sleeper, start_new_session=True).pid, flush=True)
os.kill(os.getppid(), signal.SIGUSR1)
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def on_host(monkeypatch):
    monkeypatch.setenv("CLICKMILL_CUDA_ON_HOST", "1")
    monkeypatch.setattr(processes, "GRACE_SECONDS", 0.5)


def program(name, code, seconds=AMPLE_SECONDS, **options):
    return Section(name, [sys.executable, "-c", code], seconds, **options)


def lines_by_section(logs):
    lines = (logs / REPORT).read_text().splitlines()
    return {line.split()[0]: " ".join(line.split()[1:]) for line in lines if line}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_failing_hanging_and_skipped_sections_do_not_stop_the_last(tmp_path, capsys):
    earlier = [
        program("fails", "print('FAILED a.py::b'); raise SystemExit('1 failed')"),
        program("hangs", "import time; time.sleep(600)", seconds=1, after=["fails"]),
        program("lacks", "raise SystemExit(1)", skip="It needs cuDF."),
        Section("absent", [tmp_path / "no-such-program"], AMPLE_SECONDS),
    ]
    names = [each.name for each in earlier]
    last = program("last", "print('| 7 rows/s |')", after=names, figures=tmp_path / FIGURES)
    assert check([*earlier, last], tmp_path, AMPLE_SECONDS) == 1
    found, report = lines_by_section(tmp_path), (tmp_path / REPORT).read_text()
    assert found["fails"].startswith("FAILED")
    assert f"Status 1: FAILED a.py::b; 1 failed (log: {tmp_path}/fails.log)" in found["fails"]
    assert "It did not end within 1 s." in found["hangs"]
    assert found["lacks"] == "skipped It needs cuDF."
    assert "It did not start" in found["absent"]
    assert found["last"].startswith("passed")
    assert report.index("No GPU was used") < report.index("last") < report.index("| 7 rows/s |")
    assert "FAILED: fails, hangs, absent." in report
    assert report in capsys.readouterr().out


def test_a_skipped_section_is_no_failure_and_old_metrics_are_not_reported(tmp_path):
    (tmp_path / FIGURES).write_text("an earlier run's figures")
    both = [program("works", "pass"), program("lacks", "pass", skip="It needs torch.")]
    assert check(both, tmp_path, AMPLE_SECONDS) == 0
    report = (tmp_path / REPORT).read_text()
    assert "No section failed." in report
    assert "earlier run" not in report


def test_tests_that_all_skip_have_not_passed(tmp_path):
    (tmp_path / "test_it.py").write_text("import pytest\ndef test_it(): pytest.skip('no card')\n")
    command = [sys.executable, "-m", "pytest", "-ra", "-p", "no:cacheprovider", tmp_path]
    assert check([Section("tests", command, AMPLE_SECONDS)], tmp_path, AMPLE_SECONDS) == 0
    assert lines_by_section(tmp_path)["tests"].startswith("skipped")
    assert "no card" in lines_by_section(tmp_path)["tests"]


def test_the_total_deadline_ends_a_section_and_fails_those_that_wait(tmp_path):
    both = [program("hangs", "import time; time.sleep(600)"), program("late", "", after=["hangs"])]
    assert check(both, tmp_path, 1) == 1
    assert lines_by_section(tmp_path)["hangs"].startswith("FAILED")
    assert lines_by_section(tmp_path)["late"] == "FAILED No time was left to start it."


def test_sections_run_side_by_side_unless_one_waits(tmp_path):
    def meet(mine, other):
        return (
            f"import os, time; os.mkdir({str(tmp_path / mine)!r})\n"
            f"while not os.path.exists({str(tmp_path / other)!r}): time.sleep(0.01)\n"
            f"time.sleep(0.3); os.mkdir({str(tmp_path / mine / 'done')!r})"
        )

    quiet = "; ".join(f"import os; os.stat({str(tmp_path / name / 'done')!r})" for name in "ab")
    three = [program("a", meet("a", "b")), program("b", meet("b", "a"))]
    three.append(program("quiet", quiet, after=["a", "b"]))
    assert check(three, tmp_path, AMPLE_SECONDS) == 0


def test_an_interrupt_ends_even_a_deaf_section_and_its_children_and_still_reports(tmp_path):
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        assert check([program("deaf", DEAF_PARENT)], tmp_path, AMPLE_SECONDS) == 1
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert "It was interrupted." in lines_by_section(tmp_path)["deaf"]
    pids = list(map(int, (tmp_path / "deaf.log").read_text().splitlines()[-1].split()))
    deadline = time.monotonic() + AMPLE_SECONDS
    while not all(map(is_gone, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_host_build_skips_what_needs_a_card_and_the_benchmark_runs_alone(tmp_path):
    *others, benchmark = sections.all_sections([], tmp_path / FIGURES, 1)
    skipped = [each.name for each in others if each.skip]
    assert skipped == ["cuDF", "cuML", "training", "memcheck", "racecheck"]
    assert not any("--gpu" in each.command for each in others if not each.skip)
    assert list(benchmark.after) == [each.name for each in others]


def test_with_a_card_only_what_is_missing_is_skipped(tmp_path, monkeypatch):
    monkeypatch.delenv("CLICKMILL_CUDA_ON_HOST")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pylibcudf", None)

    def by_name():
        return {each.name: each for each in sections.all_sections([], tmp_path / FIGURES, 1)}

    assert by_name()["cuDF"].skip == "It needs cuDF, and pylibcudf is not installed."
    assert by_name()["memcheck"].skip.startswith("compute-sanitizer is neither on the PATH")
    assert "--gpu" in by_name()["parity"].command
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/compute-sanitizer").touch(0o755)
    memcheck = by_name()["memcheck"]
    assert (memcheck.skip, memcheck.command[0]) == (None, f"{tmp_path}/bin/compute-sanitizer")
    assert memcheck.command[-1] == "--no-pool"
