"""Fitted learners and plain data in one zip file, which is read without pickle.

=================  ========================================================================
`manifest.json`    The format, the library versions and the SHA-256 of every other entry
`content.json`     The content. Each JSON object has a single key, which tags its type.
`arrays/N.npy`     Its arrays
`content.skops`    Its other objects, such as a learner that the user chose; absent if none
=================  ========================================================================

Format 1 has only the manifest, without checksums, and the whole content in `content.skops`.
"""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import sklearn
from scipy import sparse

from dsemiboost.ensemble.portable import PortableClassifier
from dsemiboost.errors import InputError
from dsemiboost.persistence.objects import (
    Objects,
    dump_objects,
    load_objects,
    record_all_probes,
)
from dsemiboost.persistence.objects import UnsavableError as UnsavableError
from dsemiboost.storage.location import Location
from dsemiboost.version import __version__

MODEL_FORMAT = 2
# A file may expand to the larger of these two limits.
MAX_EXPANDED_BYTES = 500_000_000
MAX_EXPANSION_RATIO = 50

_MANIFEST, _DOCUMENT, _PAYLOAD = "manifest.json", "content.json", "content.skops"
_ARRAY = "arrays/{}.npy"
# What zipfile, json and NumPy raise for malformed bytes, and our decoders for malformed values.
_DAMAGE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


def write_content(file: Location, content: Mapping[str, Any], is_standalone: bool = False) -> None:
    """Write the content atomically.

    Parameters
    ----------
    file : Location
    content : mapping
        Plain data and learners. Estimators under the key "parameters" count as unfitted.
    is_standalone : bool, default=False
        Whether other programs, under other library versions, must be able to read the file.

    Raises
    ------
    UnsavableError
        If an object in the content could not be loaded back.
    """
    arrays: list[np.ndarray] = []
    objects: Objects = {key: [] for key in content}
    encoded = {key: _encode_value(value, arrays, objects[key]) for key, value in content.items()}
    document: dict[str, Any] = {"content": encoded}
    objects = {key: values for key, values in objects.items() if values}
    entries: dict[str, bytes] = {}
    versions: dict[str, str] = {}
    if objects:
        entries[_PAYLOAD], versions = dump_objects(objects, is_standalone)
        probes = record_all_probes(objects) if is_standalone else None
        document["probes"] = _encode_value(probes, arrays, [])
    entries[_DOCUMENT] = json.dumps(document).encode()
    entries |= {_ARRAY.format(n): _dump_array(array) for n, array in enumerate(arrays)}
    manifest = {
        "format": MODEL_FORMAT,
        "dsemiboost": __version__,
        "scikit-learn": sklearn.__version__,
        "libraries": {name: version for name, version in versions.items() if name != "sklearn"},
        "sha256": {name: _compute_checksum(data) for name, data in entries.items()},
    }
    entries = {_MANIFEST: json.dumps(manifest).encode()} | entries
    data = _zip_entries(entries, zipfile.ZIP_DEFLATED)
    if sum(map(len, entries.values())) > _get_expansion_limit(len(data)):
        data = _zip_entries(entries, zipfile.ZIP_STORED)
    file.write_bytes(data)


def read_content(file: Location, trusted: Iterable[Any] = (), like: Any = None) -> dict[str, Any]:
    """Return the content of a file of any format up to `MODEL_FORMAT`.

    Parameters
    ----------
    file : Location
    trusted : iterable of types, functions or their full names
        What the file may hold from outside scikit-learn.
    like : estimator, default=None
        The packages of its parts are trusted too.

    Raises
    ------
    InputError
        If the file is missing, damaged, too large or untrusted, or needs other library versions.
    """
    try:
        data = file.read_bytes()
    except FileNotFoundError as error:
        raise InputError(f"Cannot read a model from {file}: no such file.") from error
    with report_damage(file):
        manifest, entries = _unzip_entries(data, file)
        versions = {"sklearn": manifest["scikit-learn"], **manifest.get("libraries", {})}
        load = partial(load_objects, trusted=trusted, like=like, source=str(file))
        if manifest["format"] == 1:
            return load(entries[_PAYLOAD], versions, None)

        def read_array(index: int) -> np.ndarray:
            return np.load(io.BytesIO(entries[_ARRAY.format(index)]), allow_pickle=False)

        document, objects = json.loads(entries[_DOCUMENT]), {}
        if _PAYLOAD in entries:
            probes = _decode_value(document["probes"], read_array, [])
            objects = load(entries[_PAYLOAD], versions, probes)
        return {
            key: _decode_value(value, read_array, objects.get(key, []))
            for key, value in document["content"].items()
        }


@contextmanager
def report_damage(file: Location) -> Iterator[None]:
    """Raise the errors that malformed content causes as an InputError that names the file."""
    try:
        yield
    except InputError:
        raise
    except _DAMAGE_ERRORS as error:
        raise InputError(f"{file} is not a dsemiboost model, or is damaged ({error}).") from error


def _dump_array(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _compute_checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _get_expansion_limit(file_bytes: int) -> int:
    return max(MAX_EXPANDED_BYTES, MAX_EXPANSION_RATIO * file_bytes)


def _zip_entries(entries: Mapping[str, bytes], compression: int) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression, compresslevel=1) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def _unzip_entries(data: bytes, file: Location) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the manifest and the other entries, after checking format, size and checksums."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        _check_expanded_size(archive, len(data), file)
        manifest = json.loads(archive.read(_MANIFEST))
        if manifest["format"] not in range(1, MODEL_FORMAT + 1):
            raise InputError(
                f"{file} has model format {manifest['format']}, and this dsemiboost reads formats "
                f"up to {MODEL_FORMAT}. Install dsemiboost {manifest.get('dsemiboost')}."
            )
        checksums = {_PAYLOAD: None} if manifest["format"] == 1 else manifest["sha256"]
        entries = {name: archive.read(name) for name in checksums}
    for name, expected in checksums.items():
        if expected is not None and _compute_checksum(entries[name]) != expected:
            raise ValueError(f"{name} does not match its checksum")
    if zipfile.is_zipfile(payload := io.BytesIO(entries.get(_PAYLOAD, b""))):
        with zipfile.ZipFile(payload) as nested:
            _check_expanded_size(nested, len(data), file)
    return manifest, entries


def _check_expanded_size(archive: zipfile.ZipFile, file_bytes: int, file: Location) -> None:
    """zipfile returns no more than an entry's declared size, so the declarations suffice."""
    expanded = sum(entry.file_size for entry in archive.infolist())
    if expanded > (limit := _get_expansion_limit(file_bytes)):
        raise InputError(
            f"{file} expands from {file_bytes:,} to {expanded:,} bytes. The limit for a model "
            f"file of that size is {limit:,} bytes."
        )


def _encode_value(value: Any, arrays: list[np.ndarray], objects: list[Any]) -> Any:
    """Return the JSON form, with indexes into `arrays` and `objects`, to which it appends."""

    def encode_all(items: Any) -> list[Any]:
        return [_encode_value(item, arrays, objects) for item in items]

    cls = type(value)
    if cls in (type(None), bool, int, float, str):
        return value
    if cls is list:
        return encode_all(value)
    if cls is tuple:
        return {"tuple": encode_all(value)}
    if cls is dict:
        return {"dict": [encode_all(item) for item in value.items()]}
    if cls is np.ndarray and value.dtype == object:
        return {"object_array": [value.shape, encode_all(value.flat)]}
    if cls is np.ndarray or isinstance(value, np.generic):
        arrays.append(np.asarray(value))
        return {"array" if cls is np.ndarray else "scalar": len(arrays) - 1}
    if cls is sparse.csr_array:
        return {"csr": encode_all([value.data, value.indices, value.indptr, value.shape])}
    if cls is PortableClassifier:
        return {"portable_classifier": _encode_value(value.to_dict(), arrays, objects)}
    objects.append(value)
    return {"object": len(objects) - 1}


def _decode_value(encoded: Any, read_array: Callable[[int], np.ndarray], objects: list[Any]) -> Any:
    """Invert `_encode_value`. Raise ValueError for a malformed document."""

    def decode_item(item: Any) -> Any:
        return _decode_value(item, read_array, objects)

    match encoded:
        case list():
            return [decode_item(item) for item in encoded]
        case {"tuple": items}:
            return tuple(decode_item(items))
        case {"dict": items}:
            return dict(decode_item(items))
        case {"object_array": [shape, items]}:
            return np.fromiter(decode_item(items), object, len(items)).reshape(shape)
        case {"array": index}:
            return read_array(index)
        case {"scalar": index}:
            return read_array(index)[()]
        case {"csr": parts}:
            *arrays, shape = decode_item(parts)
            matrix = sparse.csr_array(tuple(arrays), shape=shape)
            matrix.check_format()
            return matrix
        case {"portable_classifier": data}:
            return PortableClassifier.from_dict(decode_item(data))
        case {"object": index}:
            return objects[index]
        case dict():
            raise ValueError(f"unknown type tag {list(encoded)}")
    return encoded
