# The PyInstaller specification of the single binary, which `tools/package` builds.
#
# PyInstaller's bootloader needs Python as a shared library, which some builds (conda's) lack. So the
# binary contains the Python executable instead, and the bootloader loads launcher.c, which runs it.
import shutil
import subprocess
import sys
from pathlib import Path

from PyInstaller.depend import bindepend
from PyInstaller.utils.hooks import collect_submodules, copy_metadata

BOOTSTRAP_SCRIPT = """
import runpy, sys
sys.frozen, sys._MEIPASS, sys.executable = True, sys.argv.pop(1), sys.argv.pop(1)
runpy.run_module("agentenv", run_name="__main__")
"""

repository_root, work_directory = Path(SPECPATH).parents[1], Path(workpath)
launcher_path = work_directory / "liblauncher.so"
launcher_source_path = repository_root / "tools/packaging/launcher.c"
subprocess.run(["gcc", "-shared", "-fPIC", "-o", launcher_path, launcher_source_path], check=True)
bindepend.get_python_library_path = lambda: str(launcher_path)

(bootstrap_path := work_directory / "agentenv_bootstrap.py").write_text(BOOTSTRAP_SCRIPT)
# The executable's file name becomes the process name. A ._pth file beside it replaces sys.path,
# and makes Python ignore PYTHON* variables.
python_path = shutil.copy(sys.executable, work_directory / "agentenv")
extension_directory = "python{}.{}/lib-dynload".format(*sys.version_info)
(pth_file_path := work_directory / "agentenv._pth").write_text(
    f"../base_library.zip\n../{extension_directory}\n..\n"
)

module_names = []
data_paths = [repository_root / "config.toml", repository_root / "LICENSE"]
data_paths += repository_root.glob("systemd/*")
for path in sorted(repository_root.glob("agentenv/**/*")):
    parts = path.relative_to(repository_root).with_suffix("").parts
    if path.is_dir() or "__pycache__" in parts:
        continue
    is_for_guests = parts[1] in ("guest", "interpreter")
    if is_for_guests or path.suffix != ".py":
        data_paths.append(path)
    if path.suffix == ".py" and (not is_for_guests or path.stem == "__init__"):
        # List every module, because static analysis misses those that are imported dynamically.
        module_names.append(".".join(parts).removesuffix(".__init__"))

# Submodules of these packages are imported dynamically, or by extension modules.
for package in "attr", "attrs", "obstore", "opentelemetry", "pyqwest":
    module_names += collect_submodules(package)

analysis = Analysis(
    [str(repository_root / "agentenv/__main__.py")],
    pathex=[str(repository_root)],
    hiddenimports=[*module_names, "runpy"],
    noarchive=True,  # Only the bootloader can import from a PYZ archive.
    module_collection_mode={"agentenv.guest": "py", "agentenv.interpreter": "py"},
    binaries=[(str(python_path), "bin")],
    datas=[
        (str(bootstrap_path), "."),
        (str(pth_file_path), "bin"),
        *((str(path), str(path.parent.relative_to(repository_root))) for path in data_paths),
        *copy_metadata("agentenv", recursive=True),  # Libraries read versions from metadata.
    ],
    # Libraries import these optionally, so PyInstaller would otherwise bundle them.
    excludes="_pytest hypothesis IPython mypy pytest readline setuptools tkinter".split(),
)
EXE(analysis.binaries, analysis.datas, name="agentenv", strip=True)
