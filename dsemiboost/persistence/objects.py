"""Learners, and other objects that are not plain data, as a skops payload.

Loading checks the types against what the caller trusts, and returns only learners that are known
to predict as they did when they were saved.
"""

import re
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from importlib import import_module
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import InconsistentVersionWarning
lazy from skops import io as skops

from dsemiboost.ensemble.conversion import UnsupportedEstimatorError
from dsemiboost.ensemble.forest import LEAF, validate_tree_structure
from dsemiboost.errors import InputError, Setting
from dsemiboost.persistence.migration import PARAMETERS_KEY, migrate_payload
from dsemiboost.persistence.probes import Probe, record_probes, verify_probes

# Parts of scikit-learn whose helper types (trees, losses, kernels) fitted learners hold.
_LEARNER_MODULES = re.compile(
    r"sklearn\.(_loss|calibration|compose|discriminant_analysis|ensemble|feature_selection"
    r"|gaussian_process|linear_model|metrics|model_selection|multiclass|neighbors"
    r"|neural_network|preprocessing|svm|tree)\.(?!.*tests\.)"
)
_PLAIN_TYPES = {
    "functools.partial",
    "sklearn.utils.validation.check_array",
    "numpy.dtype",
    "scipy.sparse._csr.csr_array",
    "scipy.sparse._csr.csr_matrix",
    "collections.Counter",
    "sklearn.utils._bunch.Bunch",
}
# Their objects are data, with formats that later versions read.
_DATA_PACKAGES = {"numpy", "scipy", "pandas"} | sys.stdlib_module_names

type Objects = dict[str, list[Any]]  # by the key of the archive's content that holds them
type Probes = dict[str, list[list[Probe] | None]]  # as Objects; None for what is not a learner


class UnsavableError(InputError):
    """The learner holds something that cannot be loaded back, such as a lambda."""


def dump_objects(objects: Objects, is_standalone: bool) -> tuple[bytes, dict[str, str]]:
    """Return the payload, and the version of each library that its learners depend on."""
    try:
        payload = skops.dumps(_remove_metadata_requests(objects))
        types = skops.get_untrusted_types(data=payload)
        skops.loads(payload, trusted=types)  # fail now, not when the model is needed
    except Exception as error:  # whatever the learner's own state hooks raise
        raise UnsavableError(
            f"The learner cannot be saved ({error}). Replace any lambda, local function or local "
            "class in it with one that can be imported from a module."
        ) from error
    if is_standalone and (names := [name for name in types if name.startswith("__main__.")]):
        raise UnsavableError(
            f"The learner holds {', '.join(names)}, defined in a notebook or a main script, so no "
            "other process could load it. Move the definition to a module, and import it."
        )
    packages = {"sklearn"} | {name.partition(".")[0] for name in types} - _DATA_PACKAGES
    return payload, {package: _get_version(package) for package in sorted(packages)}


def record_all_probes(objects: Objects) -> Probes:
    """Return the probes of each fitted learner."""
    return {
        key: [record_probes(value) if hasattr(value, "predict") else None for value in values]
        for key, values in objects.items()
        if key != PARAMETERS_KEY
    }


def load_objects(
    payload: bytes,
    versions: Mapping[str, str],
    probes: Probes | None,
    trusted: Iterable[Any],
    like: Any,
    source: str,
) -> dict[str, Any]:
    """Load a skops payload of a dictionary.

    Parameters
    ----------
    payload : bytes
    versions : mapping
        Package names, and their versions when the payload was written.
    probes : Probes or None
        None if none were recorded.
    trusted : iterable of types, functions or their full names
    like : estimator or None
        The packages of its parts are trusted.
    source : str
        The file's name, for messages.
    """
    changed: list[str] = []
    try:
        changed = _find_changed_packages({"sklearn": versions["sklearn"]})
        types = skops.get_untrusted_types(data=payload)
        _check_types_trusted(types, trusted, like, source)
        # Reading a version imports the package, so only those of trusted types are compared.
        packages = {"sklearn"} | {name.partition(".")[0] for name in types}
        changed = _find_changed_packages({k: v for k, v in versions.items() if k in packages})
        if not changed:
            return _verify_content(_load_natively(payload, types), probes)
        if probes is not None and all([] not in each for each in probes.values()):
            with suppress(Exception):  # the migration below is the second attempt
                return _verify_content(_load_natively(payload, types, clones=True), probes)
        return _verify_content(migrate_payload(payload, types), probes)
    except InputError:
        raise
    except Exception as error:  # whatever the learner's own state hooks raise
        if not changed:
            raise InputError(
                f"The learners in {source} cannot be loaded ({error}). Either the file is damaged, "
                "or the code of its learner is not installed as it was when the file was saved."
            ) from error
        cause = str(error)
        if isinstance(error, UnsupportedEstimatorError):
            cause = f"{error} cannot be verified to predict as it did"
        names = {package: package.replace("sklearn", "scikit-learn") for package in changed}
        installed = ", ".join(f"{names[each]} {_get_version(each)}" for each in changed)
        required = " ".join(f"{names[each]}=={versions[each]}" for each in changed)
        raise InputError(
            f"The learners in {source} cannot be loaded under {installed} ({cause}). "
            f"Install {required}, which saved them, or fit the model again."
        ) from error


def _remove_metadata_requests(objects: Objects) -> Objects:
    """`set_fit_request` stores a reference cycle, which skops cannot follow. Only `fit` uses it."""

    def find_owners(root: Objects) -> list[Any]:
        reachable = _walk_objects(root, sys.maxsize, set())
        return [
            each for each, _ in reachable if "_metadata_request" in getattr(each, "__dict__", ())
        ]

    if find_owners(objects):
        objects = deepcopy(objects)
        for owner in find_owners(objects):
            del owner._metadata_request
    return objects


def _get_version(package: str) -> str:
    return str(getattr(import_module(package), "__version__", ""))


def _find_changed_packages(versions: Mapping[str, str]) -> list[str]:
    return [package for package, saved in versions.items() if _get_version(package) != saved]


def _load_natively(payload: bytes, types: list[str], clones: bool = False) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
        content = skops.loads(payload, trusted=types)
    for value, n_features in _walk_objects(content, sys.maxsize, set()):
        _validate_indexes(value, n_features)
        if clones and hasattr(value, "get_params") and not isinstance(value, type):
            clone(value)  # fails if the class has gained a parameter
    return content


def _verify_content(content: dict[str, Any], probes: Probes | None) -> dict[str, Any]:
    for key, probes_by_object in (probes or {}).items():
        for value, its_probes in zip(content[key], probes_by_object, strict=True):
            verify_probes(value, its_probes or [])
    return content


def _walk_objects(value: Any, n_features: int, visited: set[int]) -> Iterator[tuple[Any, int]]:
    """Yield each reachable object, with the input width of the estimator that holds it."""
    if value is None or isinstance(value, str | int | float | type) or id(value) in visited:
        return
    visited.add(id(value))
    children: Collection[Any]
    if isinstance(value, np.ndarray):
        children = value.ravel() if value.dtype == object else ()
    elif isinstance(value, list | tuple | dict):
        children = value.values() if isinstance(value, dict) else value
    else:
        attributes = getattr(value, "__dict__", {})
        n_features = attributes.get("n_features_in_", n_features)
        yield value, n_features
        children = attributes.values()
    for child in children:
        yield from _walk_objects(child, n_features, visited)


def _validate_indexes(value: Any, n_features: int) -> None:
    """Compiled code follows these indexes without bounds checks, so an altered one would crash."""
    match f"{type(value).__module__}.{type(value).__name__}":
        case "sklearn.tree._tree.Tree":
            if value.node_count != value.capacity or value.n_features != n_features:
                raise ValueError("the dimensions of a tree are inconsistent")
            structure = value.children_left, value.children_right, value.feature
        case "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor":
            nodes = value.nodes
            left_children = np.where(nodes["is_leaf"], LEAF, nodes["left"].astype(np.int64))
            structure = left_children, nodes["right"], nodes["feature_idx"]
        case "scipy.sparse._csr.csr_array" | "scipy.sparse._csr.csr_matrix":
            value.check_format()
            return
        case _:
            return
    validate_tree_structure(*structure, n_features)


def _check_types_trusted(types: list[str], trusted: Iterable[Any], like: Any, source: str) -> None:
    names = {name if isinstance(name, str) else _get_full_name(name) for name in trusted}
    packages = _get_foreign_packages(like)
    untrusted = [
        name
        for name in types
        if not (name in names or name.partition(".")[0] in packages or _is_learner_type(name))
    ]
    if untrusted:
        raise InputError(
            t"{source} holds types from outside scikit-learn, whose code would run. If you trust "
            t"them, load it with {Setting('model.trusted', untrusted)}."
        )


def _is_learner_type(name: str) -> bool:
    """Return whether scikit-learn's learner modules define the name, not merely import it."""
    if not _LEARNER_MODULES.match(name):
        return name in _PLAIN_TYPES
    module, _, attribute = name.rpartition(".")
    return bool(_LEARNER_MODULES.match(_get_full_name(getattr(import_module(module), attribute))))


def _get_full_name(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__name__}"


def _get_foreign_packages(estimator: Any) -> set[str]:
    """Return the packages, other than scikit-learn, of an estimator's own parts."""
    parts = [estimator, *estimator.get_params().values()] if estimator is not None else []
    modules = (getattr(part, "__module__", None) or "builtins" for part in parts)
    return {module.partition(".")[0] for module in modules} - {"builtins", "sklearn", "numpy"}
