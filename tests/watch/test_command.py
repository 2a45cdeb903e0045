"""`gingham watch` as users start it."""

import contextlib
import csv
import os
import re
import signal
import subprocess
import sys
import time

import matplotlib
import pytest
from support import invoke, run_program, run_python

pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")

WATCH = [sys.executable, "-m", "gingham", "watch", "--interval", "50ms"]
COUNTS_INTERRUPTS = """
import signal, sys
seen = []
def note(*_):
    seen.append(1)
    print("interrupted", flush=True)
signal.signal(signal.SIGINT, note)
print("ready", flush=True)
sys.stdin.readline()
sys.exit(10 + len(seen))
"""


def rows_of(path, **wanted):
    text = path.read_text() if path.exists() else ""
    rows = csv.DictReader(text[: text.rfind("\n") + 1].splitlines())
    return [row for row in rows if wanted.items() <= row.items()]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def started(*arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*WATCH, *map(str, arguments)]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes | options) as watch:
        try:
            yield watch
        finally:
            with contextlib.suppress(OSError):
                os.killpg(watch.pid, signal.SIGKILL)


def test_the_command_keeps_its_streams_and_status():
    with started("--", "sh", "-c", 'cat; echo "$1" >&2; exit 7', "sh", "--csv") as watch:
        out, err = watch.communicate("typed\n")
    assert (watch.returncode, out) == (7, "typed\n")
    assert "--csv\n" in err
    assert "Host memory" in err
    assert "\x1b" not in err


@pytest.mark.parametrize(("name", "status"), [("TERM", -signal.SIGTERM), ("ALRM", 142)])
def test_a_commands_death_by_signal_shows(name, status):
    with started("sh", "-c", f"kill -{name} $$") as watch:
        assert watch.wait() == status


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_an_interrupt_reaches_the_command_once(tmp_path, send):
    log = tmp_path / "log.csv"
    with started("--csv", log, "--", sys.executable, "-c", COUNTS_INTERRUPTS) as watch:
        assert watch.stdout.readline() == "ready\n"
        send(watch.pid, signal.SIGINT)
        assert watch.stdout.readline() == "interrupted\n"
        samples = len(rows_of(log, scope="command", kind="cpu"))
        wait_for(lambda: len(rows_of(log, scope="command", kind="cpu")) > samples + 2)
        watch.communicate("\n")
    assert watch.returncode == 11


def test_ctrl_c_keeps_the_csv_and_writes_the_page(tmp_path):
    log, page = tmp_path / "a log.csv", tmp_path / "page.html"
    home = os.environ | {"HOME": str(tmp_path), "MPLCONFIGDIR": matplotlib.get_cachedir()}
    with started("--csv", "~/a log.csv", "--report=~/page.html", env=home) as watch:
        wait_for(lambda: len(rows_of(log, kind="cpu")) > 2)
        watch.send_signal(signal.SIGINT)
        out, err = watch.communicate()
    assert watch.returncode == 0, err
    rows = rows_of(log, kind="cpu")
    assert len(rows) == len(out.splitlines())
    assert rows[0]["load_percent"] == ""
    assert 0 <= float(rows[1]["load_percent"]) <= 100
    assert "Host memory</text>" in page.read_text()


def test_descendants_are_counted_and_others_are_not(tmp_path):
    log = tmp_path / "log.csv"
    child = "import sys; held = b'x' * (80 << 20); print(flush=True); sys.stdin.read()"
    with started("--csv", log, "sh", "-c", '"$0" -c "$1"; true', sys.executable, child) as watch:
        watch.stdout.readline()
        samples = len(rows_of(log, scope="command", kind="cpu"))
        wait_for(lambda: len(rows_of(log, scope="command", kind="cpu")) > samples + 1)
        rows = rows_of(log, scope="command", kind="cpu")
        watch.communicate()
    assert 80 < float(rows[-1]["memory_mib"]) < 110
    assert any(float(row["load_percent"] or 0) > 0 for row in rows)


def test_a_command_outlives_the_duration(tmp_path):
    log = tmp_path / "log.csv"
    with started("--csv", log, "--duration", "0.1", "--", "cat") as watch:
        wait_for(lambda: any(float(row["seconds"]) >= 0.1 for row in rows_of(log)))
        assert watch.communicate("still here")[0] == "still here"
    assert watch.returncode == 0


def test_a_closed_standard_error_changes_nothing():
    done = run_program("sh", "-c", '"$@" 2>&-', "sh", *WATCH, "--", "echo", "heard")
    assert done.stdout == "heard\n"


def test_a_closed_pipe_ends_it_quietly():
    with started() as watch:
        assert watch.stdout.readline().startswith("0.0 s: ")
        watch.stdout.close()
        assert (watch.stderr.read(), watch.wait()) == ("", 0)


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_scrolls_above_the_curves_and_is_given_back(no_color):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 50))
    variables = os.environ | {"TERM": "xterm", "NO_COLOR": no_color, "PYTHONIOENCODING": "utf-8"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    seen = b""
    with started("sh", "-c", "read x; test -t 1 && echo got $x", env=variables, **streams) as watch:
        os.close(theirs)
        while b"Host memory" not in seen:
            seen += os.read(ours, 1 << 16)
        os.write(ours, b"keys\n")
        with contextlib.suppress(OSError):
            while more := os.read(ours, 1 << 16):
                seen += more
        assert watch.wait() == 0
    os.close(ours)
    text = seen.decode()
    assert "got keys" in text
    regions = re.findall(r"\x1b\[(?:1;(\d+))?r", text)
    assert regions[-1] == ""
    rows_drawn = map(int, re.findall(r"\x1b\[(\d+);1H", text))
    assert min(rows_drawn) > min(map(int, filter(None, regions))) >= 9
    assert bool(re.search(r"\x1b\[[\d;]+m", text)) == (not no_color)
    assert "█" in text.rpartition("\x1b[r")[2]


def test_it_never_imports_torch():
    done = run_python("-X", "importtime", "-m", "gingham", "watch", "--duration", " 50 MS")
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "gingham.watch.sampler" in modules
    assert not modules & {"torch", "numpy", "matplotlib"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--interval", "0"], "0.05 s or more"),
        (["--interval", "nan"], "write it as"),
        (["--duration", "-3"], "--duration"),
        (["--duration", "2 weeks"], "write it as"),
        (["--csv", "nowhere/log.csv"], "give --csv another file"),
        (["--csv", "."], "give --csv another file"),
        (["--csv"], "needs a file's name"),
        (["--report", "nowhere/page.html"], "give --report another file"),
        (["--csv", "same", "--report", "./same"], "its own file"),
        (["--csv", "log.csv", "--", "no-such-program"], "check its spelling"),
        (["--", "train.py", "--fast"], "gingham run train.py --fast"),
        (["--", "python train.py"], "without quotes"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = invoke("watch", *arguments, "--", "touch", "started")
    assert result.exit_code
    assert message in result.output + str(result.exception)
    assert not list(tmp_path.iterdir())
