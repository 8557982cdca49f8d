import json
import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="module")
def compiled(pytestconfig):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.gpu_worker.kernels.gpu.compile_launches"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
    )
    return json.loads(output)


def sass_of(compiled, name):
    return [binary["sass"] for binary in compiled["warm"] if binary["name"] == name]


def test_nothing_spills(compiled):
    spills = {(binary["name"], binary["spilled_bytes"]) for binary in compiled["warm"]}
    assert spills == {("rotate_and_store", 0), ("attend", 0), ("merge", 0)}


def test_attention_loads_keys_asynchronously_and_16_bytes_at_a_time(compiled):
    assert ["LDGSTS.E.BYPASS.128" in sass for sass in sass_of(compiled, "attend")] == [True] * 3


def test_tiles_for_prefill_use_the_warpgroup_matrix_units(compiled):
    _decode, mixed, prefill = sass_of(compiled, "attend")
    assert "HGMMA" in mixed
    assert "HGMMA" in prefill


def test_the_rotation_is_vectorized(compiled):
    (sass,) = sass_of(compiled, "rotate_and_store")
    assert "LDG.E.128" in sass
    assert "STG.E.128" in sass
    assert ".E.U16" not in sass


def test_no_shape_compiles_after_warm_up(compiled):
    assert compiled["later"] == []
