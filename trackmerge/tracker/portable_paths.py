"""Makes a run's address fit for messages and the journal, which hold only UTF-8, when a path in it is not."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re

from trackmerge.model.manifest import Address
from trackmerge.wire.rendezvous import private_folder

# An absolute path, alone or in a URI, up to the end of its last name that Python could not decode.
_UNDECODABLE = re.compile("/(?!/).*[\udc80-\udcff][^/]*")


def link_undecodable(address: Address) -> None:
    """Replaces such a path with a symbolic link to it. The link is the same each time, and is left in place."""
    for name, value in list(address.options.items()):
        if not value.isascii():
            address.options[name] = _UNDECODABLE.sub(lambda found: _link_to(found[0]), value)


def _link_to(path: str) -> str:
    if (folder := private_folder()) is None:
        return path
    link = folder / f"link-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"
    with contextlib.suppress(OSError):
        link.symlink_to(path)
    return str(link) if link.is_symlink() else path
