"""Run the CUDA tests and time a GPU against molbatch's targets, within 9 minutes.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --dry-run

The tests run while all the tasks of `gpu_tasks.py` compile and warm up, each in its own process.
Then the tasks are timed one by one. What fails or is late is reported, and the rest goes on.
"""

import argparse
import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[1]
# In seconds: from the start to the end of the warm-up, and to the end of all; and for one timing.
WARM_UP, WHOLE, TURN = 390, 520, 60
NEEDED = "torch tensordict ase rdkit numba pyarrow safetensors lazy_loader pytest xdist hypothesis"
# Each target is a time in seconds to stay under, or a factor by which to beat the fastest rival.
TARGETS = {
    "training step, fused": (3, "training step, plain"),
    "SchNet training, compiled": (3, "SchNet training, PyG"),
    "SchNet forces, compiled": (3, "SchNet forces, PyG", "SchNet forces, PyG compiled"),
    "MD step of the cluster, compiled": (1e-3,),
    "MD step of the crystal, for each atom": (1.5e-6,),
}


def run_task(task, sizes, pipe):
    """Send None once warm, and after the answer the task's seconds; or at any time, its error."""
    import molbatch as mb

    # A model that fell back must not be timed as compiled or fused.
    warnings.filterwarnings("error", ".*(runs uncompiled|use plain torch)", mb.MolbatchWarning)
    try:
        pipe.send(task(sizes, lambda: (pipe.send(None), pipe.recv())))
    except Exception:
        pipe.send(traceback.format_exc())


def receive(pipe, deadline):
    try:
        return pipe.recv() if pipe.poll(max(deadline - time.monotonic(), 0)) else "Out of time."
    except (EOFError, OSError):
        return "Its process died."


def start_tests(log):
    """Start the tests with "cuda" or "gpu" in their names, from just the files that use CUDA."""
    tests = sorted(ROOT.glob("tests/**/test_*.py"))
    files = [path for path in tests if "torch.cuda" in path.read_text(encoding="utf-8")]
    workers = str(max(min((os.cpu_count() or 1) // 3, 6), 1))
    command = [sys.executable, "-m", "pytest", "-v", "-n", workers, "-k", "cuda or gpu", *files]
    return subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)


def finish_tests(tests, deadline):
    """Return whether the tests passed. Late ones are interrupted, so that they still report."""
    for stop, until in ((signal.SIGINT, deadline), (signal.SIGKILL, deadline + 10)):
        try:
            return tests.wait(max(until - time.monotonic(), 0)) == 0
        except subprocess.TimeoutExpired:
            os.killpg(tests.pid, stop)
    return False


def describe(name, seconds):
    """Return a task's line in the report, from all tasks' seconds or errors."""
    if isinstance(seconds[name], str):
        return f"{name:<40}FAILED: {seconds[name].strip().splitlines()[-1]}"
    line = f"{name:<40}{seconds[name] * 1e3:>10.4g} ms"
    target, *rivals = TARGETS.get(name, (None,))
    if times := [seconds[rival] for rival in rivals if not isinstance(seconds[rival], str)]:
        factor = min(times) / seconds[name]
        verdict = "met" if factor >= target else "missed"
        return f"{line}   {factor:.2f}× as fast as its rival; target {target}×: {verdict}"
    if target and not rivals:
        verdict = "met" if seconds[name] <= target else "missed"
        return f"{line}   target {target * 1e3:g} ms: {verdict}"
    return line


def time_tasks(tasks, sizes, tests, start):
    """Return whether the tests passed, and each task's seconds or the reason that it has none."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, {}
    for name, task in tasks.items():
        pipes[name], theirs = context.Pipe()
        processes[name] = context.Process(target=run_task, args=(task, sizes, theirs))
        processes[name].start()
        theirs.close()
    try:
        seconds = {name: receive(pipe, start + WARM_UP) for name, pipe in pipes.items()}
        for name in tasks:
            if seconds[name] is not None:
                processes[name].kill()
        passed = finish_tests(tests, start + WARM_UP)
        for name, pipe in pipes.items():
            if seconds[name] is None:
                pipe.send(None)
                seconds[name] = receive(pipe, min(time.monotonic() + TURN, start + WHOLE))
            processes[name].kill()
            processes[name].join()
        return passed, seconds
    finally:
        for process in processes.values():
            process.kill()
        finish_tests(tests, time.monotonic())


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report", type=Path, default=ROOT / "benchmarks/results/gpu")
    parser.add_argument("--dry-run", action="store_true", help="on a CPU, tiny and uncompiled")
    parser.add_argument("--only", default="", help="time just the tasks with this in their names")
    options = parser.parse_args()
    if lacking := [name for name in NEEDED.split() if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(lacking)}. Run pip install '.[dev]' with it.")
    # The processes share the cores, and use this checkout whether it is installed or not.
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.environ.update(PYTHONPATH=paths, OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="3")
    sys.path.insert(0, str(ROOT))
    if options.dry_run:
        os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_VISIBLE_DEVICES="")
    import torch
    from gpu_tasks import DRY_RUN, ON_GPU, TASKS

    if not (options.dry_run or torch.cuda.is_available()):
        sys.exit(
            f"Torch {torch.__version__} of {sys.executable} sees no GPU. Name another Python with "
            "make gpu PYTHON=..., or try the benchmarks on a CPU with make gpu-dry-run."
        )
    sizes = DRY_RUN if options.dry_run else ON_GPU
    options.report.mkdir(parents=True, exist_ok=True)
    tasks = {name: task for name, task in TASKS.items() if options.only in name}
    log = options.report / "tests.log"
    print(f"Running the tests and warming up, for at most {WARM_UP} s.", flush=True)
    with log.open("w") as file:
        passed, seconds = time_tasks(tasks, sizes, start_tests(file), start)

    versions = {d.name: d.version for d in importlib.metadata.distributions()}
    known = dict.fromkeys(TASKS, "Left out.") | seconds
    lines = [
        "A dry run, whose times mean nothing" if options.dry_run else torch.cuda.get_device_name(),
        f"Python {platform.python_version()}, torch {torch.__version__}, Triton "
        f"{versions.get('triton')}; {sizes}; {time.monotonic() - start:.0f} s in all",
        f"Tests {'passed' if passed else 'FAILED'}: {log.read_text().splitlines()[-1].strip('= ')}",
        *(describe(name, known) for name in tasks),
    ]
    errors = [f"\n{name}:\n{text}" for name, text in seconds.items() if isinstance(text, str)]
    (options.report / "report.txt").write_text("\n".join([*lines, *errors, ""]), encoding="utf-8")
    print(*lines, f"The report and the tests' log are in {options.report}.", sep="\n")
    sys.exit(bool(errors) or not passed)


if __name__ == "__main__":
    main()
