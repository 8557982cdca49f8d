import numpy as np

from chairlift.wire import pack, unpack


def test_columns_are_little_endian_int32():
    assert pack([1, -1]) == b"\x01\0\0\0\xff\xff\xff\xff"
    assert unpack(pack(np.arange(6)[::2])).tolist() == [0, 2, 4]
    assert unpack(pack([])).tolist() == []


def test_a_wider_column_keeps_large_values():
    assert unpack(pack([2**40], "<i8"), "<i8").tolist() == [2**40]
