import subprocess
import sys

from tests.persistence.support import FORMATS

SERVE = """
import sys, pandas, dsemiboost
row = pandas.read_csv(f"{sys.argv[1]}/2-rows.csv", nrows=1)
for name in ("table", "text"):
    model = dsemiboost.load(f"{sys.argv[1]}/2-{name}.zip")
    model.predict(row), model.predict_proba(row), model.explain_predictions(row)
print(*{"dask", "distributed", "lightgbm", "skops"} & sys.modules.keys())
"""


def test_loading_and_predicting_import_no_training_library():
    assert subprocess.check_output([sys.executable, "-c", SERVE, FORMATS], text=True).split() == []
