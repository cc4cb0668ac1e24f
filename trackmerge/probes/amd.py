"""AMD cards, from the files of the amdgpu driver.

AMD's own library is not used: ROCm's torch imports it when it is installed, and fails if its version is wrong.
"""

from __future__ import annotations

import contextlib
import errno
import os
from pathlib import Path
from typing import NamedTuple

from trackmerge.model.notices import Once
from trackmerge.model.records import Key, Op
from trackmerge.probes import GIB, Readings, stat
from trackmerge.probes.vendor import matching

ROOT = Path("/")
# The card lacks the sensor, or is powered down while nothing uses it.
_EXPECTED = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENODATA, errno.EPERM, errno.EBUSY)


class _Field(NamedTuple):
    """The first of `files` that can be read gives the value. A name in braces is a sensor's label."""

    files: tuple[str, ...]
    divisor: float = 1.0


_DEFAULT = {
    stat("gpu/utilization_percent"): _Field(("gpu_busy_percent",)),
    stat("gpu/memory_used_gib", adds_up=True): _Field(("mem_info_vram_used",), GIB),
    stat("gpu/power_watts", adds_up=True): _Field(("power1_average", "power1_input"), 1e6),
    stat("gpu/temperature_celsius"): _Field(("{junction}", "{edge}"), 1e3),
    stat("gpu/sm_clock_mhz"): _Field(("freq1_input",), 1e6),
}
_EXTRA = {
    stat("gpu/memory_utilization_percent"): _Field(("mem_busy_percent",)),
    stat("gpu/power_limit_watts", adds_up=True): _Field(("power1_cap",), 1e6),
    stat("gpu/memory_clock_mhz"): _Field(("{mclk}",), 1e6),
}


class _Device(NamedTuple):
    """A device as ROCm counts them: a card, or one partition of a card."""

    render_minor: int
    unique_id: int  # The same for all partitions of a card, and 0 on a card that has none.
    address: str  # The whole card's, on the PCI bus.

    @property
    def uuid(self) -> str:
        return f"GPU-{self.unique_id:016x}" if self.unique_id else ""

    @property
    def folder(self) -> Path:
        return ROOT / f"sys/class/drm/renderD{self.render_minor}/device"


class AmdReader:
    """Reads the sensors in a card's folder."""

    def __init__(self, folder: Path, label: str, uuid: str, number: int, fields: dict[Key, _Field]) -> None:
        self.label, self.uuid = label, uuid
        self.number: int | None = number
        self.errors: dict[str, str] = {}
        self._once = Once()
        files = {path.name: path for path in (*folder.glob("*"), *folder.glob("hwmon/*/*"))}
        for path in folder.glob("hwmon/*/*_label"):
            files[f"{{{_text(path)}}}"] = path.with_name(path.name.replace("_label", "_input"))
        total = _text(folder / "mem_info_vram_total")
        self.memory_gib = int(total) / GIB if total.isdecimal() else 0.0
        self._fields = [
            (key, [files[name] for name in field.files if name in files], field.divisor)
            for key, field in fields.items()
        ]

    def read(self) -> Readings:
        values = ((key, self._first(key, paths), divisor) for key, paths, divisor in self._fields)
        return {key: value / divisor for key, value, divisor in values if value is not None}

    def _first(self, key: Key, paths: list[Path]) -> int | None:
        failure: Exception | None = None
        for path in paths:
            try:
                return int(path.read_bytes())
            except (OSError, ValueError) as error:
                failure = error
        self.errors[key.name] = str(failure or "the driver has no such file")
        if failure and getattr(failure, "errno", None) not in _EXPECTED:
            message = "amdgpu cannot read %s of %s (%s). Fields that fail are left out; the rest go on."
            self._once.warn(message, key.name, self.label, failure)
        return None


class Amd:
    """Finds the cards in the order in which ROCm gives them to torch."""

    default = frozenset(key.name for key in _DEFAULT)
    extra = frozenset(key.name for key in _EXTRA)

    def __init__(self, extra_stats: tuple[str, ...] = ()) -> None:
        wanted = matching(self.extra, extra_stats)
        self._fields = {**_DEFAULT, **{key: field for key, field in _EXTRA.items() if key.name in wanted}}
        self._all = _devices()
        self._visible = _visible([device for device in self._all if _may_open(device)])
        self._cards: dict[_Device, AmdReader | None] = {}
        self.has_driver, self.count = bool(self._all), len(self._visible)

    def card(self, index: int, uuid: str) -> AmdReader | None:
        # torch's UUID holds even if the variables were set later, but cannot tell partitions apart.
        named = [device for device in self._all if device.uuid and device.uuid == _from_torch(uuid)]
        found = named if len(named) == 1 else self._visible[index : index + 1]
        if found and found[0] not in self._cards:
            self._cards[found[0]] = self._open(found[0])
        return self._cards[found[0]] if found else None

    def close(self) -> None:
        pass

    def _open(self, device: _Device) -> AmdReader | None:
        """Only a card's first partition has the sensors, and they measure the whole card."""
        siblings = [other for other in self._all if other.uuid == device.uuid] if device.uuid else [device]
        folders = [*(other.folder for other in siblings), ROOT / "sys/bus/pci/devices" / device.address]
        sensors = ("hwmon", "gpu_busy_percent", "mem_info_vram_used")
        folder = next((path for path in folders if any((path / name).exists() for name in sensors)), None)
        if folder is None:
            return None
        # What adds up over ranks is left to the first partition, so that it counts once.
        first = folder == device.folder
        fields = {key: field for key, field in self._fields.items() if first or key.op is not Op.SUM}
        name = _text(folder / "product_name") or "AMD GPU"
        partition = "" if first and len(siblings) == 1 else f" renderD{device.render_minor}"
        uuid = device.uuid or device.address
        return AmdReader(folder, f"{name} {uuid}{partition}", uuid, self._all.index(device), fields)


def _devices() -> list[_Device]:
    """The topology's other nodes are CPUs, or devices that a container hides by refusing to describe them."""
    devices = []
    nodes = (ROOT / "sys/class/kfd/kfd/topology/nodes").glob("[0-9]*")
    for node in sorted(nodes, key=lambda path: int(path.name)):
        pairs = (line.partition(" ") for line in _text(node / "properties").splitlines())
        facts = {name: int(value) for name, _, value in pairs if value.isdecimal()}
        if facts.get("simd_count") and "drm_render_minor" in facts:
            place = facts.get("location_id", 0)  # Its last three bits number the partitions.
            address = f"{facts.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.0"
            devices.append(_Device(facts["drm_render_minor"], facts.get("unique_id", 0), address))
    return devices


def _may_open(device: _Device) -> bool:
    """ROCm passes over a device whose node in /dev/dri is missing or closed to this user."""
    folder = ROOT / "dev/dri"
    return not folder.is_dir() or os.access(folder / f"renderD{device.render_minor}", os.R_OK | os.W_OK)


def _visible(devices: list[_Device]) -> list[_Device]:
    """ROCR's variable filters first. HIP's, or else CUDA's, chooses among what is left."""
    env = os.environ
    if (variable := env.get("ROCR_VISIBLE_DEVICES")) is not None:
        devices = _choose(devices, variable, strict=True)
    if (variable := env.get("HIP_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES"))) is not None:
        devices = _choose(devices, variable, strict=False)
    return devices


def _choose(devices: list[_Device], variable: str, *, strict: bool) -> list[_Device]:
    """An invalid entry ends the list. For ROCR, which is `strict`, so does a repeated or ambiguous one."""
    chosen: list[_Device] = []
    for entry in map(str.strip, variable.upper().split(",")):
        if entry.isdecimal():
            matches = devices[int(entry) :][:1]
        else:
            matches = [each for each in devices if len(entry) > 4 and each.uuid.upper().startswith(entry)]
        if not matches or (strict and (len(matches) > 1 or matches[0] in chosen)):
            break
        if matches[0] not in chosen:
            chosen.append(matches[0])
    return chosen


def _from_torch(uuid: str) -> str:
    """On ROCm, the 16 bytes of torch's UUID are the characters of the card's id."""
    with contextlib.suppress(ValueError):
        return f"GPU-{bytes.fromhex(uuid.replace('-', '')).decode()}"
    return ""


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
