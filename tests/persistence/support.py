"""Access to the stored samples of each format, and edits to model files."""

import hashlib
import io
import json
import zipfile
from pathlib import Path

import numpy as np

FORMATS = Path(__file__).parents[1] / "formats"


def read_entries(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zip_entries(entries, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def edit_manifest(path, **changes):
    entries = read_entries(path.read_bytes())
    entries["manifest.json"] = json.dumps(json.loads(entries["manifest.json"]) | changes)
    path.write_bytes(zip_entries(entries))


def edit_arrays(path, edit, update_checksums=True):
    """Call `edit` on every array of the file, including those of the skops payload."""
    entries = _edit_entries(read_entries(path.read_bytes()), edit)
    path.write_bytes(zip_entries(entries))
    if update_checksums:
        del entries["manifest.json"]
        edit_manifest(path, sha256={k: hashlib.sha256(v).hexdigest() for k, v in entries.items()})


def _edit_entries(entries, edit):
    for name, data in entries.items():
        if name.endswith(".skops"):
            entries[name] = zip_entries(_edit_entries(read_entries(data), edit))
        elif name.endswith(".npy"):
            array, buffer = np.load(io.BytesIO(data)), io.BytesIO()
            edit(array)
            np.save(buffer, array)
            entries[name] = buffer.getvalue()
    return entries
