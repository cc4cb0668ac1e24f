"""Lays out the files through which Linux describes a machine and a container, for `psutil.PROCFS_PATH`."""

from pathlib import Path

GIB = 2**30


def describe(folder, used_gib=8, groups="", mounts=(), files=None):
    """A host of 64 GiB. `mounts` holds (root, folder, type, options), and `files` the groups' contents."""
    proc = Path(folder, "proc")
    (proc / "self").mkdir(parents=True)
    for name in ("stat", "net", "diskstats", "vmstat"):
        (proc / name).symlink_to(Path("/proc", name))
    free = (64 - used_gib) * 2**20
    sizes = {"MemTotal": 64 * 2**20, "MemFree": free, "MemAvailable": free}
    sizes.update(dict.fromkeys(("Buffers", "Cached", "Shmem", "Active", "Inactive"), 0))
    (proc / "meminfo").write_text("".join(f"{name}: {size} kB\n" for name, size in sizes.items()))
    (proc / "self" / "cgroup").write_text(groups)
    lines = [
        f"1 0 0:1 {root} {folder}/{at} rw - {kind} cgroup {options}\n" for root, at, kind, options in mounts
    ]
    (proc / "self" / "mountinfo").write_text("".join(lines))
    for name, text in (files or {}).items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(f"{text}\n")
    return str(proc)
