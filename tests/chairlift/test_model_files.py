import pytest

from chairlift.errors import StartupError
from chairlift.model_files import ModelFiles
from tests.support.models import SMOL


def test_a_hub_id_is_pinned_to_a_commit():
    files = ModelFiles.locate(SMOL)
    assert len(files.revision) == 40
    assert files.read_json("config.json")["model_type"] == "llama"
    assert ModelFiles.locate(files.source, files.revision) == files


def test_a_relative_folder_is_made_absolute_for_the_other_roles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ModelFiles.locate(".").source == str(tmp_path.resolve())


def test_json_may_have_a_byte_order_mark_or_be_absent(tmp_path):
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n"a": 1\r\n}\r\n')
    files = ModelFiles.locate(str(tmp_path))
    assert files.read_json("config.json") == {"a": 1}
    assert files.read_json("generation_config.json") == {}


@pytest.mark.parametrize("content", [b"{", b"[]", b"\xff\x00\xff"])
def test_bad_json_names_its_file(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(StartupError, match=r"config\.json"):
        ModelFiles.locate(str(tmp_path)).read_json("config.json")


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"has no tokenizer\.json"):
        ModelFiles.locate(str(tmp_path)).require("tokenizer.json")
    with pytest.raises(StartupError, match="absent is not a folder"):
        ModelFiles.locate(str(tmp_path / "absent"))
