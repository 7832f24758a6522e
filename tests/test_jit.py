"""Kernels run whatever state their cache is in. Each test starts new processes on a copy."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import molbatch as mb

PACKAGE = Path(mb.__file__).parent

TINY_KERNEL = """
from molbatch.jit import kernel

@kernel
def double(x):
    return 2 * x

assert double(21) == 42
print("loaded" if double.stats.cache_hits else "compiled")
"""

READ_XYZ = """
import os
import molbatch as mb

assert os.path.samefile(mb.__path__[0], "molbatch")
with open("water.xyz", "w") as file:
    file.write("3\\nenergy=-2.5\\nO 0 0 0\\nH 0.96 0 0\\nH -0.24 0.93 0\\n")
water = mb.read("water.xyz")[0]
print(water["atoms", "positions"][1].tolist(), float(water["energy"]))
"""
WATER = "[0.96, 0.0, 0.0] -2.5"


@pytest.fixture
def install(tmp_path):
    """A folder with a copy of the package, and no caches."""
    shutil.copytree(PACKAGE, tmp_path / "molbatch", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def run(install, script, **variables):
    path = install / "script.py"
    if not path.exists():  # Writing it again would outdate its cache.
        path.write_text(script)
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    done = subprocess.run(
        [sys.executable, path],
        cwd=install,
        env={**inherited, "PYTHONPATH": str(install), **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def truncate(install, suffix):
    sizes = {path: path.stat().st_size for path in install.rglob(f"*{suffix}")}
    assert sizes
    for path, size in sizes.items():
        os.truncate(path, size // 2)
    return sizes


def test_xyz_is_read_with_nowhere_to_keep_a_cache(install):
    # Permissions do not stop root, but nobody can make a folder in place of a file or below one.
    for folder in {path.parent for path in install.rglob("*.py")}:
        (folder / "__pycache__").touch()
    (install / "file").touch()
    below = str(install / "file" / "folder")
    assert run(install, READ_XYZ, HOME=below, XDG_CACHE_HOME=below, NUMBA_CACHE_DIR=below) == WATER
    assert not list(install.rglob("*.nb[ic]"))


def test_xyz_is_read_with_a_truncated_cache(install):
    # Where the suite has compiled the kernels already, their files spare the first compilation.
    for path in (PACKAGE / "io").rglob("*.nb[ic]"):
        copy = install / "molbatch" / path.relative_to(PACKAGE)
        copy.parent.mkdir(exist_ok=True)
        shutil.copy(path, copy)
    assert run(install, READ_XYZ) == WATER
    sizes = {**truncate(install, ".nbi"), **truncate(install, ".nbc")}
    assert run(install, READ_XYZ) == WATER
    assert any(path.stat().st_size > size // 2 for path, size in sizes.items())


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_a_truncated_cache_costs_one_compilation(install, suffix):
    assert run(install, TINY_KERNEL) == "compiled"
    truncate(install, suffix)
    assert run(install, TINY_KERNEL) == "compiled"
    assert run(install, TINY_KERNEL) == "loaded"


def test_only_the_shared_decorator_compiles_with_numba():
    compilers = {"njit", "jit", "vectorize", "guvectorize", "cfunc"}

    def compiles(node):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("numba"):
            return any(alias.name in compilers for alias in node.names)
        return isinstance(node, ast.Attribute) and (
            node.attr == "njit" or (node.attr in compilers and ast.unparse(node.value) == "numba")
        )

    users = [
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if any(map(compiles, ast.walk(ast.parse(path.read_bytes()))))
    ]
    assert users == ["jit.py"]
