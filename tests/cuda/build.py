"""Builds the simulated cards: one library that answers to the name of each of NVIDIA's that torch needs."""

import fcntl
import hashlib
import importlib.util
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("simulator")
NVML = Path(__file__).parents[1] / "probes" / "nvml.c"
HOME = Path(sys.prefix) / "cuda"
HEADERS = HOME / "nvidia" / "cu13" / "include"
_NVIDIA_LIBRARY = r"lib(?:cu|nv|nccl)[\w.]*"
_NVIDIA_FUNCTION = r"nccl|cu[A-Z]|cusparseLt|nvshmem"  # These are imported without a version.


def libraries():
    """The folder for LD_LIBRARY_PATH. It is built if it is missing, or was made from other sources."""
    if not HEADERS.is_dir():
        sys.exit("Simulated cards need the environment of `tox -e cuda`: run this with .tox/cuda/bin/python.")
    torch = Path(importlib.util.find_spec("torch").origin).parent
    inputs = [*sorted(SOURCES.iterdir()), NVML, Path(__file__), torch / "version.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    folder = HOME / f"lib-{digest[:12]}"
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            shutil.rmtree(draft := HOME / "draft", ignore_errors=True)
            draft.mkdir()
            _build(draft, sorted((torch / "lib").glob("*.so")))
            draft.rename(folder)
    return folder


def _build(folder, torch_libraries):
    def run(*command):
        return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    def compile_source(source):
        run("g++", "-std=c++17", "-O1", "-Wall", "-fPIC", "-isystem", HEADERS, "-c", source)
        return f"{source.stem}.o"

    with ThreadPoolExecutor(4) as pool:
        objects = list(pool.map(compile_source, SOURCES.glob("*.cpp")))
    imported = _imports(run("nm", "-D", "--undefined-only", *torch_libraries))
    modelled = set(re.findall(r" T (\w+)", run("nm", *objects)))
    rest = sorted(set().union(*imported.values()) - modelled)
    stubs = [f'int {name}() {{ return sim_succeed("{name}"); }}' for name in rest]
    (folder / "rest.c").write_text("\n".join(["int sim_succeed(const char *);", *stubs]))
    versions = [f"{version} {{ {'; '.join(names)}; }};" for version, names in imported.items() if version]
    (folder / "versions.map").write_text("\n".join(versions))
    run("gcc", "-fPIC", "-c", "rest.c")
    run("gcc", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", "-o", "libnvidia-ml.so.1", NVML)
    linking = ["-shared", "-pthread", "-Wl,--version-script=versions.map", "-o", "libsimulator.so"]
    run("g++", *linking, *objects, "rest.o", "libnvidia-ml.so.1", "-ldl")
    for name in set(re.findall(rf"NEEDED.*\[({_NVIDIA_LIBRARY})\]", run("readelf", "-d", *torch_libraries))):
        (folder / name).symlink_to("libsimulator.so")


def _imports(listing):
    """The names of NVIDIA's functions in the output of `nm`, by the version that torch asks for."""
    found = defaultdict(set)
    for name, version in re.findall(r" U (\w+)@*(\S*)", listing):
        if re.match(f"{_NVIDIA_LIBRARY}|NVSHMEM", version) or re.match(_NVIDIA_FUNCTION, name):
            found[version].add(name)
    return found
