"""Times every command and public function, small and large, each in a fresh process and beside a yardstick."""

import argparse
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from string import Template
from typing import NamedTuple

from interface_cases import CASES, COMMANDS, PREPARATIONS, SIZES, UNTIMED, Case

HERE = Path(__file__).resolve().parent
TIMED_CALL = "{setup}\nimport time; started = time.perf_counter()\n{call}\nprint(time.perf_counter() - started)"
CACHE_SETTINGS = ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")
HEADINGS = ["Case", "Size", "Process (s)", "Call (s)", "MiB", "Yardstick", "Compared", "Its MiB", "Its (s)", "Ratio"]
FORMS = ["<31", "<5", ">11", ">8", ">5", "<12", "<9", ">7", ">7", ">6", ">9", ">6"]


class Figures(NamedTuple):
    process: float  # seconds, with the start-up
    call: float  # seconds of a function's call, or of a command's whole process
    mib: float  # the peak memory of the largest process


class Bench:
    """A checkout, and a folder with its inputs of one size."""

    def __init__(self, checkout: Path, size: str, folder: Path, is_cold: bool) -> None:
        self.checkout, self.folder, self.is_cold, self.values = checkout, folder, is_cold, dict(SIZES[size])
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            self.values |= {"port": first.getsockname()[1], "helper_port": second.getsockname()[1]}
        if not (folder / "inputs.ready").exists():
            folder.mkdir(parents=True, exist_ok=True)
            self._run([[str(HERE / "interface_inputs.py"), "$rows"]])
            (folder / "inputs.ready").touch()

    def prepare(self, name: str) -> None:
        if name and not (ready := self.folder / f"{name}.ready").exists():
            shutil.rmtree(self.folder / name, ignore_errors=True)
            for lines in PREPARATIONS[name]:
                self._commands(lines)
            ready.touch()

    def ours(self, name: str, case: Case) -> Figures:
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        (self.folder / "out").mkdir()
        for line in case.before:
            self._commands(line)
        if self.is_cold:
            shutil.rmtree(self.folder / "cache/fedjax-ssp/compiled", ignore_errors=True)
        if name in COMMANDS:
            return self._commands(case.code)
        # A public name loads its module on first use. That is start-up, and no part of the call.
        imports = "; ".join(["import fedjax_ssp as fs", *re.findall(r"\bfs\.\w+", case.code)])
        return self.python(f"{imports}\n{case.code}")

    def python(self, code: str) -> Figures:
        setup, _, call = code.rpartition("\n")
        figures = self._run([["-c", TIMED_CALL.format(setup=setup, call=call)]])
        return figures._replace(call=float((self.folder / "printed").read_text().split()[-1]))

    def _commands(self, lines: str) -> Figures:
        return self._run([["-m", "fedjax_ssp", *line.split()] for line in lines.splitlines()])

    def _run(self, programs: list[list[str]]) -> Figures:
        """Run Python with each list of arguments, side by side, until all but a helper have ended."""
        # The caches are a user's default ones: a command keeps its compiled programs, and a function does not.
        environment = {name: value for name, value in os.environ.items() if name not in CACHE_SETTINGS}
        environment |= {"PYTHONPATH": str(self.checkout), "XDG_CACHE_HOME": str(self.folder / "cache")}
        environment["ORT_DISABLE_TELEMETRY"] = "1"
        running, peak, started = {}, 0, time.perf_counter()
        with (self.folder / "printed").open("w") as printed, (self.folder / "log").open("w") as log:
            for program in programs:
                words = [sys.executable, *(Template(word).substitute(self.values) for word in program)]
                process = subprocess.Popen(words, cwd=self.folder, env=environment, stdout=printed, stderr=log)
                running[process.pid] = process
        helpers = {pid for pid, program in zip(running, programs, strict=True) if "helper" in program}
        try:
            while running.keys() - helpers:
                pid, status, usage = os.wait4(-1, 0)
                ended, peak = running.pop(pid), max(peak, usage.ru_maxrss)
                if status:
                    raise SystemExit(f"{self.checkout}: {ended.args!r}\n{(self.folder / 'log').read_text()[-3000:]}")
            seconds = time.perf_counter() - started
        finally:
            for process in running.values():
                process.kill()
                process.wait()
        return Figures(seconds, seconds, peak / (2**20 if sys.platform == "darwin" else 2**10))


def row(name: str, benches: list[Bench], turns: int) -> list[str]:
    """Return a case's medians. We, the other checkout and the yardstick take turns."""
    case = CASES[name]
    for bench in benches:
        bench.prepare(case.needs)
    taken = [
        [*(bench.ours(name, case) for bench in benches), benches[0].python(case.yardstick.code)] for _ in range(turns)
    ]
    ours, *others, yardstick = (
        Figures(*map(statistics.median, zip(*figures, strict=True))) for figures in zip(*taken, strict=True)
    )
    by_call = name not in COMMANDS and not case.yardstick.is_floor
    own, *rivals = (figures.call if by_call else figures.process for figures in (ours, yardstick, *others))
    cells = [f"{ours.process:.2f}", "" if name in COMMANDS else f"{ours.call:.3f}", f"{ours.mib:.0f}"]
    cells += [case.yardstick.name, "calls" if by_call else "processes", f"{yardstick.mib:.0f}"]
    return cells + [cell for seconds in rivals for cell in (f"{seconds:.3f}", f"{own / seconds:.2f}")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", nargs="?", type=Path, help="another checkout, to compare with")
    parser.add_argument("--cases", default="", metavar="REGEX", help="run only the cases whose names match")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--turns", type=int, default=3, help="the median passes over the first, which fills the caches")
    parser.add_argument("--cold", action="store_true", help="empty JAX's cache of compiled programs before each turn")
    parser.add_argument("--folder", type=Path, help="keep the inputs and caches here, for the same checkouts")
    options = parser.parse_args()
    if not (names := list(filter(re.compile(options.cases).search, CASES))):
        parser.error(f"--cases matches none of: {'; '.join(CASES)}")
    checkouts = [HERE.parents[1], *([options.other.resolve()] if options.other else [])]

    for name, reason in UNTIMED.items():
        print(f"{name} is not timed: {reason}.")
    print_row([*HEADINGS, *(["Other (s)", "Ratio"] if options.other else [])])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.folder or scratch).resolve()
        for size in options.sizes:
            benches = [Bench(path, size, folder / f"{size}-{at}", options.cold) for at, path in enumerate(checkouts)]
            for name in names:
                print_row([name, size, *row(name, benches, options.turns)])


def print_row(cells: list[str]) -> None:
    print("  ".join(f"{cell:{form}}" for cell, form in zip(cells, FORMS, strict=False)), flush=True)


if __name__ == "__main__":
    main()
