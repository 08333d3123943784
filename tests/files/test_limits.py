"""Each input is read in a process whose address space and CPU time are capped."""

import gzip
import json
import subprocess
import sys
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
import zarr

CAPPED_READER = """
import json, resource, sys
import psutil
from dsemiboost.errors import InputError
from dsemiboost.files import Source, read_table

def read(path):
    try:
        return str(read_table(Source(path=path)).features.compute().shape)
    except InputError as error:
        return str(error)

read(sys.argv[1])  # Start the libraries' threads, whose stacks count as data.
process = psutil.Process()
resource.setrlimit(resource.RLIMIT_DATA, [process.memory_info().data + 2**30] * 2)
resource.setrlimit(resource.RLIMIT_CPU, [int(sum(process.cpu_times()[:2])) + 30] * 2)
print(json.dumps({path.rpartition("/")[2]: read(path) for path in sys.argv[1:]}))
"""
EXPECTED = {
    "cell.csv": "(2, 2)",
    "long-cell.csv": "exceeds the limit of 4 MB",
    "long-line.csv.gz": "exceeds the limit of 4 MB",
    "late-long-line.csv.gz": "exceeds the limit of 4 MB",
    "long-line.jsonl.gz": "exceeds the limit of 4 MB",
    "deep.jsonl": "limit of 32 levels",
    "wide.csv": "the limit is 100,000",
    "vector.parquet": "the limit is 100,000",
    "strings.parquet": "the limit is 200 times",
    "sparse.xlsx": "limit",
    "expanding.xlsx": "limit of 1 GB",
    "variable.zarr": "chunks of variable size",
}


def write_inputs(directory):
    (directory / "cell.csv").write_text(f"a,b\n1,{'x' * 2_500_000}\n2,y\n")
    (directory / "long-cell.csv").write_text(f"a,b\n1,{'x' * 9_000_000}\n2,y\n")
    line = gzip.compress(b"x" * 10**7) * 500  # Concatenated members decompress to 5 GB.
    (directory / "long-line.csv.gz").write_bytes(line)
    (directory / "long-line.jsonl.gz").write_bytes(line)
    (directory / "late-long-line.csv.gz").write_bytes(
        gzip.compress(b"a,b\n" + b"1,2\n" * 10**6) + line
    )
    (directory / "deep.jsonl").write_text('{"a":' * 5000 + "1" + "}" * 5000)
    names = ",".join(f"c{i}" for i in range(100_001))
    (directory / "wide.csv").write_text(f"{names}\n" + ("1," * 100_000 + "1\n") * 3)
    pq.write_table(pa.table({"v": [np.zeros(100_001)]}), directory / "vector.parquet")
    strings = pa.DictionaryArray.from_arrays(np.zeros(200_000, np.int32), ["x" * 30_000])
    pq.write_table(pa.table({"s": strings}), directory / "strings.parquet", store_schema=False)
    with xlsxwriter.Workbook(directory / "sparse.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write(0, 0, "a")
        sheet.write(1_000_000, 16_000, 1)
    with ZipFile(directory / "expanding.xlsx", "w", ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", "")
        archive.infolist()[0].file_size = 2**31 - 1
    with zarr.config.set({"array.rectilinear_chunks": True}):
        zarr.create_array(
            directory / "variable.zarr", shape=(3, 2), chunks=[[1, 2], [2]], dtype="f4"
        )


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers mmap only on Linux")
def test_input_past_a_limit_is_rejected_under_a_memory_and_time_cap(tmp_path):
    write_inputs(tmp_path)
    command = [sys.executable, "-c", CAPPED_READER, *(tmp_path / name for name in EXPECTED)]
    results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert {name: text for name, text in results.items() if EXPECTED[name] not in text} == {}
