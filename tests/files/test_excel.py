from datetime import date, time

import pandas as pd
import pytest
import xlsxwriter

from dsemiboost.errors import InputError
from dsemiboost.files import Source, read_table


def test_worksheet_as_people_format_it(tmp_path, read_frame):
    with xlsxwriter.Workbook(tmp_path / "rows.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        workbook.add_worksheet("Empty")
        date_format = workbook.add_format({"num_format": "dd/mm/yy"})
        time_format = workbook.add_format({"num_format": "hh:mm"})
        sheet.merge_range("B2:E2", "Animals seen")
        sheet.write_row("B4", ["id", "mass", "day", "hour", "kind"])
        sheet.write_column("B5", [7, "007", 8])
        sheet.write_column("C5", [1.25e-12, "n/a", "2.5"])
        sheet.write_column("D5", [date(2024, 2, 1)] * 3, date_format)
        sheet.write_column("E5", [time(9, 30)] * 3, time_format)
        sheet.merge_range("F5:F6", "cat")
        sheet.write_row("B9", ["Total", 2.5])
    with pytest.raises(InputError, match="skip_footer=1"):
        read_frame(tmp_path, id="id", label="kind")
    frame = read_frame(tmp_path, id="id", label="kind", skip_footer=1)
    assert frame["key"].tolist() == ["7", "007", "8"]
    assert frame["mass"].fillna(0).tolist() == [1.25e-12, 0, 2.5]
    assert frame["y"].fillna("").tolist() == ["cat", "cat", ""]
    assert (frame["day"][0], frame["hour"][0]) == (pd.Timestamp("2024-02-01"), pd.Timedelta("9.5h"))


def test_several_worksheets_are_ambiguous(tmp_path, read_frame):
    with pd.ExcelWriter(tmp_path / "rows.xlsx") as writer:
        for name, value in (("North", 1), ("South", 2)):
            pd.DataFrame({"a": [value]}).to_excel(writer, sheet_name=name, index=False)
    for options in ({}, {"sheet": "West"}):
        with pytest.raises(InputError, match=r"\['North', 'South'\]. Set `sheet`"):
            read_frame(tmp_path, **options)
    schema = read_table(Source(path=tmp_path, sheet="south")).schema
    assert read_frame(tmp_path, schema)["a"].tolist() == [2]
