import shutil
import warnings
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import zarr
from scipy import sparse

from dsemiboost import similarity_matrix
from dsemiboost.errors import StoreError
from dsemiboost.similarity import build
from dsemiboost.storage import Location, Store
from dsemiboost.storage.blocks import ArrayGroup
from tests.problems import make_classifier, make_problem

ROOT = Path(__file__).parents[2]
LAYOUTS = {"sparse": {}, "tiles": {"method": "paper", "tiles": "stored"}}


@pytest.fixture
def format_1_store(tmp_path, small_blocks):
    """A store that version 0.1.0 wrote, with its rows and its products S @ V."""
    shutil.unpack_archive(ROOT / "tests/formats/1-store.zip", tmp_path)
    return tmp_path / "store", dict(np.load(tmp_path / "rows.npz"))


def list_zarr_paths(store):
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", ResourceWarning)  # from the finalizers of other tests
        return [path for path, _ in zarr.open_group(store, mode="r").members(max_depth=None)]


@pytest.mark.parametrize("values", [np.zeros((4, 3), np.float32), np.empty(0, np.int32)])
@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_zero_and_empty_arrays_round_trip(scheme, values, tmp_path):
    group = ArrayGroup(Location(f"{scheme}{tmp_path}"), "block")
    group.write_arrays(values=values)
    np.testing.assert_array_equal(group.read_array("values"), values, strict=True)


def test_prune_keeps_recent_entries_and_foreign_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for seed in range(3):
        make_classifier(store=tmp_path, n_rounds=1).fit(*make_problem(seed=seed)[:2])
    (tmp_path / "fits" / "notes.txt").write_text("mine")
    Store(Location(tmp_path)).prune_entries(keep=1)
    assert [file.read_text() for file in tmp_path.rglob("notes.txt")] == ["mine", "mine"]
    assert len(list(tmp_path.glob("*/*/zarr.json"))) == 2
    newest = make_classifier(store=tmp_path, n_rounds=1).fit(*make_problem(seed=2)[:2])
    assert newest.diagnostics_["rounds_resumed"] == 1


def test_directory_with_reserved_name_is_refused(tmp_path):
    (tmp_path / "fits").mkdir()
    with pytest.raises(StoreError, match="'fits', which dsemiboost did not write"):
        make_classifier(store=tmp_path).fit(*make_problem()[:2])


@pytest.mark.usefixtures("small_blocks")
def test_documented_code_reads_matrix_with_zarr_and_dask_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y, _ = make_problem()
    make_classifier(store="store", n_rounds=1).fit(X, y)
    assert any(path.endswith("matrix/3/indptr") for path in list_zarr_paths("store"))

    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    [code] = [block for block in page.split("```") if block.startswith("python\nimport dask")]
    exec(code.removeprefix("python"), names := {})
    order, expected = names["row_order"], similarity_matrix(X).to_dask().compute()
    assert isinstance(names["S"], da.Array)
    assert (sparse.csr_array(names["S"].compute()) != expected[order][:, order]).nnz == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_format_1_matrix_is_reused_without_search(format_1_store, layout, monkeypatch):
    store, rows = format_1_store
    monkeypatch.delattr(build, "search_neighbors")
    model = make_classifier(store=store, n_rounds=1, **LAYOUTS[layout]).fit(rows["X"], rows["y"])
    S = similarity_matrix(rows["X"], store=store, **LAYOUTS[layout])
    assert model.diagnostics_["similarity"]["reused"]
    np.testing.assert_allclose((S @ rows["V"]).compute(), rows[layout], rtol=1e-5)
    assert not list(store.rglob("manifest.json"))
    assert list_zarr_paths(store)


def test_damaged_format_1_matrix_is_rebuilt(format_1_store):
    store, rows = format_1_store
    next(store.glob("similarity/*/matrix/1/weights/c/0")).unlink()
    model = make_classifier(store=store, n_rounds=1).fit(rows["X"], rows["y"])
    assert not model.diagnostics_["similarity"]["reused"]


def test_prune_orders_format_1_entries_by_last_use(format_1_store):
    store, _ = format_1_store
    Store(Location(store)).prune_entries(keep=1)
    assert [path.name for path in store.glob("similarity/*/[mt][ai][tl]*")] == ["tiles"]
