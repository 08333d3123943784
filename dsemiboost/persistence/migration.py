"""Reading scikit-learn objects that another version saved, without running their class's code.

Fitted learners become `PortableClassifier`. Estimators among the parameters are rebuilt unfitted,
through their constructors.
"""

import inspect
import io
import json
import pkgutil
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

lazy from skops import io as skops

from dsemiboost.ensemble.conversion import (
    EstimatorState,
    UnsupportedEstimatorError,
    convert_classifier,
)
from dsemiboost.ensemble.portable import PortableClassifier

PARAMETERS_KEY = "parameters"  # of an archive's content; it holds no fitted learner

_SCHEMA_FILE = "schema.json"
_STATE_PATH = f"{EstimatorState.__module__}.{EstimatorState.__name__}"
_CLASS_LOADERS = ("ObjectNode", "TreeNode", "LossNode")


def migrate_payload(payload: bytes, trusted: Sequence[str]) -> dict[str, Any]:
    """Load a skops payload of a dictionary, whichever scikit-learn version wrote it.

    Raises
    ------
    UnsupportedEstimatorError
        If a fitted learner has no portable equivalent.
    """
    content = skops.loads(_detach_classes(payload), trusted=[*trusted, _STATE_PATH])
    return {
        key: _map_estimators(_rebuild_estimator if key == PARAMETERS_KEY else _convert_state, value)
        for key, value in content.items()
    }


def _detach_classes(payload: bytes) -> bytes:
    """Rewrite the payload so that each scikit-learn object loads as an `EstimatorState`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(payload)) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name == _SCHEMA_FILE:
                data = json.dumps(json.loads(data, object_hook=_detach_class)).encode()
            target.writestr(name, data)
    return buffer.getvalue()


def _detach_class(node: dict[str, Any]) -> dict[str, Any]:
    if node.get("__loader__") not in _CLASS_LOADERS or not node["__module__"].startswith("sklearn"):
        return node
    stored = (node.get("content") or {}).get("content")
    path = json.dumps(f"{node['__module__']}.{node['__class__']}")
    attributes = (stored if isinstance(stored, dict) else {}) | {
        "class_path": _make_node("JsonNode", "str", content=path, is_json=True)
    }
    key_types = _make_node(
        "ListNode", "list", content=[_make_node("TypeNode", "str")] * len(attributes)
    )
    return {
        "__loader__": "ObjectNode",
        "__module__": EstimatorState.__module__,
        "__class__": EstimatorState.__name__,
        "content": _make_node("DictNode", "dict", content=attributes, key_types=key_types),
    }


def _make_node(loader: str, builtin: str, **fields: Any) -> dict[str, Any]:
    return {"__loader__": loader, "__module__": "builtins", "__class__": builtin, **fields}


def _map_estimators(function: Callable[[EstimatorState], Any], value: Any) -> Any:
    if isinstance(value, EstimatorState):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_estimators(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_estimators(function, item) for item in value)
    if hasattr(value, "fit"):
        raise UnsupportedEstimatorError(type(value).__name__)
    return value


def _convert_state(state: EstimatorState) -> PortableClassifier:
    _expose_tree_arrays(state)
    return PortableClassifier.from_dict(convert_classifier(state).to_dict())


def _expose_tree_arrays(value: Any) -> None:
    """Give each saved `Tree` the array attributes that are properties of a live one."""
    if isinstance(value, list | tuple):
        for item in value:
            _expose_tree_arrays(item)
    elif isinstance(value, EstimatorState) and value.class_path.endswith("._tree.Tree"):
        nodes = value.nodes
        if value.node_count != len(nodes):
            raise ValueError(f"a tree has {len(nodes)} nodes; expected {value.node_count}")
        value.children_left, value.children_right = nodes["left_child"], nodes["right_child"]
        value.feature, value.threshold = nodes["feature"], nodes["threshold"]
        value.missing_go_to_left, value.value = nodes["missing_go_to_left"], value.values
    elif isinstance(value, EstimatorState):
        _expose_tree_arrays(list(vars(value).values()))


def _rebuild_estimator(state: EstimatorState) -> Any:
    """Return an unfitted estimator with those saved parameters that its class still has."""
    cls = pkgutil.resolve_name(state.class_path)
    saved = {name: value for name, value in vars(state).items() if not _is_deprecated(value)}
    if cls.__name__ == "LogisticRegression":
        saved = _upgrade_logistic_parameters(saved)
    names = inspect.signature(cls).parameters.keys() & saved.keys()
    return cls(**{name: _map_estimators(_rebuild_estimator, saved[name]) for name in names})


def _is_deprecated(value: Any) -> bool:
    return isinstance(value, str) and value == "deprecated"


def _upgrade_logistic_parameters(saved: dict[str, Any]) -> dict[str, Any]:
    """scikit-learn 1.10 has `alpha` and `l1_ratio` in place of `C` and `penalty`."""
    upgraded = dict(saved)
    penalty = upgraded.pop("penalty", "")
    if "C" in upgraded:
        upgraded["alpha"] = 1 / upgraded.pop("C") * (penalty is not None)
    upgraded["l1_ratio"] = {"l1": 1.0, "l2": 0.0}.get(penalty, saved.get("l1_ratio") or 0.0)
    for name, former_default in [("dual", False), ("intercept_scaling", 1)]:
        if upgraded.get(name) == former_default:
            del upgraded[name]
    return upgraded
