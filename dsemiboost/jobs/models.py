"""From a job's model settings to a classifier, and from a run's directory back to one."""

import math
import zipfile
from collections.abc import Sequence
from inspect import isfunction
from typing import Any, NamedTuple

from sklearn.base import is_classifier

from dsemiboost.classifier import SemiBoostClassifier, load
from dsemiboost.config import MethodParameters
from dsemiboost.ensemble.fingerprint import fingerprint_estimator
from dsemiboost.errors import InputError, Setting
from dsemiboost.files.schema import Schema
from dsemiboost.jobs.config import CheckRequest, Job, ModelSettings, import_object
from dsemiboost.jobs.publishing import MODEL_FILE, SCHEMA_FILE, OutputDirectory
from dsemiboost.progress import logger
from dsemiboost.storage import Location
from dsemiboost.storage.markers import read_directory_format

_LEARNER = Setting("model.learner")
_EXAMPLE = "sklearn.linear_model.LogisticRegression"


class JobModel(NamedTuple):
    """A fitted classifier, with what is needed to apply it to a table."""

    classifier: SemiBoostClassifier
    schema: Schema | None  # None for a model that was saved from Python


def build_learner(settings: ModelSettings) -> Any:
    """Call the named class or function with the parameters, or return None for the default."""
    if settings.learner is None:
        return None
    factory = import_object(settings.learner, _LEARNER, _EXAMPLE)
    try:
        learner = factory(**settings.params)
    except (TypeError, ValueError) as error:
        raise InputError(
            t"Cannot build the learner: {error}. Check {Setting('model.params')}."
        ) from error
    if not (hasattr(learner, "__sklearn_tags__") and is_classifier(learner)):
        raise InputError(f"{settings.learner} is not a scikit-learn classifier, as {_EXAMPLE} is.")
    return learner


def fingerprint_learner(settings: ModelSettings, learner: Any) -> str | None:
    """Return a string that identifies the learner, and is equal in every process."""
    if settings.learner is None:
        return None
    return fingerprint_estimator(learner)


def build_classifier(job: Job, learner: Any, schema: Schema) -> SemiBoostClassifier:
    """Return the unfitted classifier that the job describes, for a table with `schema`."""
    params = job.model.model_dump(include=set(MethodParameters.model_fields))
    params |= get_data_parameters(job, schema)
    for name in params.keys() & {"class_prior", "class_weight"}:
        if isinstance(by_class := params[name], dict):
            params[name] = {parse_label(str(key), job, schema): by_class[key] for key in by_class}
    return SemiBoostClassifier(
        learner,
        store=job.store_url,
        storage_options=job.storage_options or None,
        verbose=False,  # the command shows the progress, also of evaluations of this model
        random_state=job.model.seed,
        **params,
    )


def get_data_parameters(job: Job | CheckRequest, schema: Schema) -> dict[str, Any]:
    """Return the classifier's `unlabeled` and `column_types`, for a table with `schema`."""
    marker, column_types = job.model.unlabeled, job.model.column_types
    if marker in ("None", "none"):  # TOML has no null
        marker = None
    elif isinstance(marker, str):
        marker = parse_label(marker, job, schema)
    if schema["label"] in job.data.text:  # the labels are then classes exactly as written
        column_types = {schema["label"]: "category", **(column_types or {})}
    return {"unlabeled": marker, "column_types": column_types}


def get_trusted_types(settings: ModelSettings) -> list[Any]:
    """Return the types that a job may load: it already runs its learner's code."""
    learner = build_learner(settings)
    components = [] if learner is None else [learner, *learner.get_params().values()]
    classes = [type(component) for component in components if hasattr(component, "get_params")]
    return [*settings.trusted, *classes, *filter(isfunction, components)]


def resolve_threshold(job: Job, classifier: SemiBoostClassifier, schema: Schema) -> float | None:
    """Convert `publish.threshold` to the probability from which `classes_[1]` is predicted."""
    classes, positive = classifier.classes_.tolist(), get_positive_class(job, schema)
    if positive is not None and positive not in classes:
        raise InputError(
            t"{Setting('publish.positive_class', positive)} is not one of the classes {classes}."
        )
    if (threshold := job.publish.threshold) is None:
        return None
    if len(classes) != 2:
        raise InputError(t"{Setting('publish.threshold')} needs 2 classes; found {len(classes)}.")
    if positive is None and classes not in ([0, 1], [-1, 1]):
        raise InputError(
            t"Set {Setting('publish.positive_class')} to the class of {classes} whose probability "
            t"{Setting('publish.threshold')} applies to."
        )
    return math.nextafter(1 - threshold, 1) if positive == classes[0] else threshold


def get_positive_class(job: Job, schema: Schema) -> Any:
    """Return `publish.positive_class` as the table spells it, or None."""
    label = job.publish.positive_class
    return None if label is None else parse_label(str(label), job, schema)


def load_run(output: OutputDirectory, run_id: str, trusted: Sequence[Any]) -> JobModel:
    """Load the model of one run."""
    url = output.get_url(run_id, MODEL_FILE)
    classifier = load(url, trusted=list(trusted), storage_options=output.storage_options)
    schema = (output.locate_run(run_id) / SCHEMA_FILE).read_json()
    return JobModel(classifier, schema)


def load_saved_model(path: str, run_id: str | None, trusted: Sequence[Any]) -> JobModel:
    """Load a model file, or the model of an output directory's given or else current run."""
    location = Location(path)
    if location.is_directory() or not location.exists():
        output = OutputDirectory(path)
        run_id = output.resolve_run_id(run_id)
        logger.info("Using run %s", run_id)
        return load_run(output, run_id, trusted)
    if run_id:
        raise InputError(t"{Setting('run')} requires an output directory; {location} is a file.")
    schema_file = location.parent / SCHEMA_FILE
    is_published = location.name == MODEL_FILE and schema_file.exists()
    schema = schema_file.read_json() if is_published else None
    return JobModel(load(path, trusted=list(trusted)), schema)


def is_model_location(path: str) -> bool:
    """Return whether `path` is an output directory or a model file, as opposed to data."""
    location = Location(path)
    if location.is_directory():
        return read_directory_format(location, "output") is not None
    if not location.exists():
        return False
    with location.open("rb") as file:
        return zipfile.is_zipfile(file) and zipfile.Path(file, "manifest.json").exists()


def parse_label(name: str, job: Job | CheckRequest, schema: Schema) -> Any:
    """Convert a label from a flag or a TOML key to the type that it has in the table."""
    if (column := schema["label_column"]) is None or column["kind"] == "text":
        return name.lower() if job.data.lowercase else name
    booleans = {"true": True, "false": False}
    return int(name) if name.removeprefix("-").isdecimal() else booleans.get(name.lower(), name)
