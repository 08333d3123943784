import pytest

from dsemiboost.errors import InputError


def test_keys_may_be_nested_absent_late_or_of_mixed_type(write_file, read_frame, small_partitions):
    content = (
        '\ufeff{"id": 12345678901234567890123, "size": {"w/h": 1.5}, "n": "2"}\r\n\r\n'
        + '{"size": null, "n": "NA"}\n' * 20
        + '{"n": 3, "id": "007", "size": {"w/h": 2}, "kind": "cat"}'
    )
    frame = read_frame(write_file(content, "rows.jsonl"), id="id", label="kind")
    assert list(frame) == ["size.w/h", "n", "y", "key"]
    assert frame.iloc[[0, -1]].fillna({"y": ""}).to_numpy().tolist() == [
        [1.5, 2, "", "12345678901234567890123"],
        [2, 3, "cat", "007"],
    ]
    assert frame.iloc[1:-1].isna().all(axis=None)


@pytest.mark.parametrize("content", ['[{"a": 1}]', '{"a": 1}\n{"a": ', '{\n"a": 1\n}'])
def test_other_json_is_rejected_with_the_line(content, write_file, read_frame):
    with pytest.raises(InputError, match="is not a JSON object"):
        read_frame(write_file(content, "rows.json"))
