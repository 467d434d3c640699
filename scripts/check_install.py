"""Install the package as a user would, and run it away from the checkout.

    python scripts/check_install.py wheel    # a wheel built from the working tree's tracked files
    python scripts/check_install.py git      # the last commit, through a git URL

The package goes into a new virtual environment, which borrows this interpreter's dependencies.
"""

import argparse
import os
import shutil
import site
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("trtllm_kimi", "trtllm_kimi_plugin")


def _output(*command: str | Path, cwd: Path) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


def _tracked_files(source: str) -> list[str]:
    listing = ("ls-tree", "-r", "--name-only", "HEAD") if source == "git" else ("ls-files",)
    names = _output("git", *listing, cwd=ROOT).splitlines()
    return [name for name in names if source == "git" or (ROOT / name).is_file()]


def _build_wheel(files: list[str], folder: Path) -> str:
    """Build from a copy, so that no stale build folder or untracked file finds its way in."""
    for name in files:
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, folder / "source" / name)
    _output(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source", cwd=folder)
    [wheel] = folder.glob("*.whl")
    return str(wheel)


def _install(requirement: str, folder: Path) -> Path:
    """Return the environment's site-packages."""
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv" / "bin" / "python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    _output(*pip, "install", "--no-deps", requirement, cwd=folder)
    [packages] = folder.glob("venv/lib/python*/site-packages")
    # Only the folders: their own .pth files, such as an editable install's, are not processed.
    borrowed = [*site.getsitepackages(), *(path for path in sys.path if "site-packages" in path)]
    (packages / "borrowed.pth").write_text("\n".join(dict.fromkeys(borrowed)))
    return packages


def check(source: str, folder: Path) -> None:
    files = _tracked_files(source)
    requirement = f"git+{ROOT.as_uri()}" if source == "git" else _build_wheel(files, folder)
    packages = _install(requirement, folder)
    shipped = [name for name in files if name.split("/")[0] in PACKAGES]
    if missing := [name for name in shipped if not (packages / name).is_file()]:
        raise SystemExit(f"the install lacks {', '.join(missing)}")
    if not list(packages.glob("trtllm_kimi-*.dist-info/licenses/LICENSE")):
        raise SystemExit("the install lacks the licence")
    command = folder / "venv" / "bin" / "trtllm-kimi"
    plugin = Path(_output(command, "plugin-dir", cwd=folder).strip())
    if not plugin.samefile(packages / "trtllm_kimi_plugin"):
        raise SystemExit(f"the installed command runs the code beside {plugin}")
    print(_output(command, "demo", cwd=folder))
    print(f"{source} install: all {len(shipped)} package files are there, and the demo ran")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", choices=("wheel", "git"))
    with tempfile.TemporaryDirectory() as temporary:
        check(parser.parse_args().source, Path(temporary))
