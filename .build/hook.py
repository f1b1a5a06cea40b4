"""Hatchling's hook that compiles the kernels: every .pyx file of the package.

With MAPREG_BOUNDS_CHECKS=1, each index of theirs is checked, which is slower.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parents[1]
# The oldest processor of its kind, so that a wheel runs on any. BLAS does the vector work.
ZIG = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]
# Read before any thread starts: until Python 3.12, sysconfig fills its cache without a lock.
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
INCLUDES = [f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")]


def system_compiler() -> list[str] | None:
    """Find the command of a C compiler that takes gcc's options, if there is one."""
    for command in os.environ.get("CC", ""), "cc", "gcc", "clang":
        words = shlex.split(command)
        found = words and sys.platform != "win32" and shutil.which(words[0])
        # Without its developer tools, macOS has a cc that only offers to install them.
        if found and subprocess.run([*words, "--version"], capture_output=True).returncode == 0:
            return words
    return None


def linker_options() -> list[str]:
    """Tell an extension how to find the interpreter's symbols."""
    if sys.platform == "win32":
        version = sysconfig.get_config_var("py_version_nodot")
        return [f"-L{Path(sys.base_prefix, 'libs')}", f"-lpython{version}"]
    return ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-s"]


def compiled(source: Path, scratch: Path) -> Path:
    """Translate one kernel to C, and compile it to an extension in `scratch`."""
    checks = os.environ.get("MAPREG_BOUNDS_CHECKS") == "1"
    directives = (
        f"boundscheck={checks},initializedcheck={checks},"
        "wraparound=False,cdivision=True,auto_pickle=False"
    )
    code = scratch / f"{source.stem}.c"
    extension = code.with_suffix(SUFFIX)
    cython = [sys.executable, "-m", "cython", "-3", "-X", directives, source, "-o", code]
    subprocess.run(cython, check=True, cwd=ROOT)
    options = ["-shared", "-fPIC", "-O3", "-fwrapv", "-fno-math-errno", "-DNDEBUG", "-w"]
    compiler = [*(system_compiler() or ZIG), *options, *INCLUDES]
    subprocess.run([*compiler, code, "-o", extension, *linker_options()], check=True)
    return extension


class KernelsHook(BuildHookInterface):
    """Puts the extensions in the wheel, or beside their sources for an editable install."""

    def dependencies(self) -> list[str]:
        """Ask for a compiler only where there is none."""
        return [] if system_compiler() else ["ziglang"]

    def initialize(self, version: str, build_data: dict) -> None:
        """Compile the kernels side by side."""
        self.scratch = TemporaryDirectory()
        sources = sorted(path.relative_to(ROOT) for path in ROOT.glob("mapreg/**/*.pyx"))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            extensions = list(pool.map(compiled, sources, [Path(self.scratch.name)] * len(sources)))
        for source, extension in zip(sources, extensions, strict=True):
            place = source.with_name(extension.name)
            if version == "editable":
                (ROOT / place).unlink(missing_ok=True)  # a running process may have it open
                shutil.copy(extension, ROOT / place)
            else:
                build_data["force_include"][str(extension)] = place.as_posix()
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict, artifact_path: str) -> None:
        """Remove the C files."""
        self.scratch.cleanup()
