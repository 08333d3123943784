"""Tables in, predictions out.

    table = read_table(Source(path="rows.csv", label="kind", id="key"))
    model.fit(table.features, table.labels)              # table.schema is plain JSON
    new_table = read_table(Source(path="new/*.csv"), table.schema)
    row_count = write_predictions(model, new_table, "out.csv")

`table.read_table` runs the stages in order: `listing` expands paths into files, `inspection` gets
each file's layout from the module of its format, `schema` selects and types the columns, and
`partitions` reads them. Tasks run on the active `distributed.Client`, if there is one.
"""

from dsemiboost.config import Source
lazy from dsemiboost.files.listing import fingerprint
lazy from dsemiboost.files.predictions import write_predictions
lazy from dsemiboost.files.table import Table, read_table
lazy from dsemiboost.files.writing import write_rows

__all__ = ["Source", "Table", "fingerprint", "read_table", "write_predictions", "write_rows"]
