"""An altered index is reported in one line that names the key. A bug of ours is not reported as damage."""

import json
import shutil
from pathlib import Path

import pytest

import vitscope
from vitscope import InputError
from vitscope.runs.artefacts import Artefact
from vitscope.runs.stored_json import Stored

# Each stored kind's index, how a user opens its folder, and a key that it cannot do without.
KINDS = {
    "probe/probe.json": (vitscope.load, "labels"),
    "edit/edit.json": (vitscope.load, "model"),
    "repaired/repair.json": (vitscope.load, "model"),
    "replacement/replacement.json": (vitscope.load, "model"),
    "compact/compact.json": (vitscope.load, "file"),
    "features/features.json": (vitscope.load_features, "layers"),
    "transcoder/transcoder.json": (vitscope.load_transcoder, "layers"),
    "audit/audit.json": (vitscope.repair, "cues"),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(Path(__file__).parents[1] / "stored/formats-2.zip", folder)
    return folder


@pytest.mark.parametrize("damage", ["missing key", "wrong type"])
@pytest.mark.parametrize("name", KINDS)
def test_an_altered_index_gets_one_line_that_names_the_key(stored, tmp_path, name, damage):
    opener, key = KINDS[name]
    path = shutil.copytree((stored / name).parent, tmp_path / "copy") / Path(name).name
    index = json.loads(path.read_text())
    del index[key]
    path.write_text(json.dumps(index | ({key: 7} if damage == "wrong type" else {})))
    with pytest.raises(InputError, match=rf"{path.name} is incomplete or altered \({key}: .*Restore it") as raised:
        opener(path.parent)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("bug", [KeyError, TypeError, AttributeError])
def test_a_bug_in_our_own_reader_is_not_reported_as_damage(stored, tmp_path, monkeypatch, bug):
    def broken(*_):
        raise bug("ours")

    (tmp_path / "thing.json").write_text('{"format_version": 1}')
    with pytest.raises(bug, match="ours"):
        Artefact("thing.json", "thing", Stored, (broken,)).read(tmp_path)
    monkeypatch.setattr("vitscope.models.provenance.moved_along", broken)
    with pytest.raises(bug, match="ours"):
        vitscope.load(stored / "probe")
