import errno
import os
import shutil
import sys
import threading

import pytest
from support import PLUGINS, events, plugin, results, run, summary

import fedsim
from fedsim.data.fashion_mnist import read_mini
from fedsim.records.folder import RunFolder

pytestmark = pytest.mark.xdist_group("resume")
METHOD = f"algorithm.name={plugin('methods.py:Remembering')}", f"model.name={plugin('parts.py:Normed')}"


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return results(run(tmp_path_factory.mktemp("run"), *METHOD, "rounds=4").folder)


def resumed(folder, *overrides):
    run(folder, *METHOD, "rounds=4", *overrides, resume=True)
    assert [event.step for event in events(folder).Scalars("time/round")] == [1, 2, 3, 4]
    return results(folder)


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_crash_at_any_write_resumes_to_the_same_bits(undisturbed, tmp_path, monkeypatch):
    """A copy of the folder just before each rename or deletion is what a kill at that moment would leave."""
    images, one_at_a_time = [], threading.Lock()

    def copying(function):
        def wrapped(path, *arguments, **options):
            with one_at_a_time:  # the driver and the recorder's thread both write
                if str(path).startswith(str(tmp_path / "run")) and os.path.exists(path):
                    images.append(tmp_path / f"crash{len(images)}")
                    shutil.copytree(tmp_path / "run", images[-1])
                return function(path, *arguments, **options)

        return wrapped

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying(os.replace))
        patch.setattr(os, "rename", copying(os.rename))
        patch.setattr(os, "unlink", copying(os.unlink))
        run(tmp_path / "run", *METHOD, "rounds=3")
    assert len(images) > 30
    for image in images:
        assert resumed(image) == undisturbed, image


@pytest.mark.parametrize("failing", range(0, 40, 4))
def test_a_full_disk_leaves_the_last_checkpoint_whole(failing, undisturbed, tmp_path, monkeypatch, caplog):
    fsync, calls = os.fsync, iter(range(10**6))

    def full(descriptor):
        if next(calls) >= failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(fedsim.RunFailed, match="No space left on device"):
        patch.setattr(os, "fsync", full)
        run(tmp_path, *METHOD, "rounds=4")
    assert resumed(tmp_path) == undisturbed
    assert "not whole" not in caplog.text


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda file: file.write_bytes(b""), os.unlink])
@pytest.mark.parametrize("part", ["round-*.json", "state/*.pt", "clients/*/*/3-*.pt", "journal-a.jsonl"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(part, damage, undisturbed, tmp_path, caplog):
    run(tmp_path, *METHOD, "rounds=2")
    older = set(tmp_path.rglob("*"))
    run(tmp_path, *METHOD, "rounds=3", resume=True)
    damage(max((tmp_path / "checkpoint").glob(part), key=lambda file: (file not in older, file)))
    assert resumed(tmp_path) == undisturbed
    # The journal has a second copy, and a manifest that is gone was simply never written.
    noticed = "journal" not in part and not (damage is os.unlink and "json" in part)
    assert ("Going on from round 2" in caplog.text) == noticed


def test_with_no_whole_checkpoint_nothing_is_touched(tmp_path):
    run(tmp_path)
    for file in (tmp_path / "checkpoint" / "state").iterdir():
        flip_a_bit(file)
    before = files_of(tmp_path)
    with pytest.raises(fedsim.BadInput, match="no checkpoint is whole"):
        run(tmp_path, resume=True)
    assert files_of(tmp_path) == before


def test_the_published_files_are_made_again(undisturbed, tmp_path):
    run(tmp_path, *METHOD, "rounds=4")
    for name in ("summary.json", "metrics.parquet", "model.pt"):
        (tmp_path / name).write_bytes(b"spoilt")
    assert resumed(tmp_path) == undisturbed


def test_a_moved_folder_resumes_with_moved_code(undisturbed, tmp_path):
    run(tmp_path / "here", *METHOD, "rounds=2")
    moved = shutil.copytree(PLUGINS, tmp_path / "code")
    there = (tmp_path / "here").rename(tmp_path / "there")
    assert resumed(there, f"algorithm.name={moved}/methods.py:Remembering", "engine.checkpoint_every=3") == undisturbed


def test_an_extended_run_equals_a_longer_one_under_sparse_evaluation(tmp_path):
    run(tmp_path / "extended", "eval.every=2")
    extended = run(tmp_path / "extended", "eval.every=2", "rounds=5", resume=True)
    assert results(extended.folder) == results(run(tmp_path / "long", "eval.every=2", "rounds=5").folder)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("local.lr=0.1", r"local\.lr was 0\.05 and is now 0\.1"),
        ("seed=1", "seed was 0 and is now 1"),
        ("engine.block=2", r"engine\.block was 1 and is now 2"),
        ("algorithm.name=fedcd", r"algorithm\.name was fedavg and is now fedcd"),
        ("rounds=2", "has already done 3"),
    ],
)
def test_changed_settings_are_refused_by_name(override, message, tmp_path):
    run(tmp_path)
    before = files_of(tmp_path)
    with pytest.raises(fedsim.BadInput, match=message):
        run(tmp_path, override, resume=True)
    assert files_of(tmp_path) == before


def test_a_cosine_schedule_cannot_be_stretched(tmp_path):
    run(tmp_path, "local.schedule.name=cosine")
    with pytest.raises(fedsim.BadInput, match="reaches zero after 3 rounds"):
        run(tmp_path, "local.schedule.name=cosine", "rounds=5", resume=True)


def test_changed_data_is_refused(tmp_path):
    def write_idx(first):
        for split in ("train", "t10k"):
            part, start = read_mini().train, first if split == "train" else 0
            for kind, array in (("images-idx3", part.inputs[..., 0]), ("labels-idx1", part.labels.astype("u1"))):
                array = array[start : start + 100]
                header = bytes([0, 0, 8, array.ndim]) + b"".join(length.to_bytes(4) for length in array.shape)
                (tmp_path / f"{split}-{kind}-ubyte").write_bytes(header + array.tobytes())

    write_idx(0)
    run(tmp_path / "run", f"data.source={tmp_path}")
    write_idx(1)
    with pytest.raises(fedsim.BadInput, match="since the training data changed"):
        run(tmp_path / "run", f"data.source={tmp_path}", "rounds=4", resume=True)


@pytest.mark.parametrize("edited", ["method.py", "helper_of_method.py"])
def test_changed_plugin_code_is_refused(edited, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "helper_of_method", raising=False)
    (tmp_path / "helper_of_method.py").write_text("RATE = 1\n")
    (tmp_path / "method.py").write_text(
        "import fedsim\nfrom helper_of_method import RATE\nclass Mine(fedsim.Algorithm): ...\n"
    )
    run(tmp_path / "run", f"algorithm.name={tmp_path}/method.py:Mine")
    with (tmp_path / edited).open("a") as file:
        file.write("RATE = 2\n")
    with pytest.raises(fedsim.BadInput, match=r"the code of .*method\.py:Mine changed"):
        run(tmp_path / "run", f"algorithm.name={tmp_path}/method.py:Mine", "rounds=4", resume=True)


def test_a_folder_in_use_is_refused(tmp_path):
    run(tmp_path)
    with RunFolder(tmp_path).locked(), pytest.raises(fedsim.BadInput, match="another process is running it"):
        run(tmp_path, "rounds=4", resume=True)
    assert summary(tmp_path)["rounds"] == 3


def test_only_what_changed_is_written_and_old_versions_go(tmp_path):
    settings = *METHOD, "algorithm.heads=frozen", "clients.count=12", "clients.per_round=2"
    run(tmp_path, *settings, "rounds=20")
    checkpoint = tmp_path / "checkpoint"
    before = {file: file.stat().st_mtime_ns for file in checkpoint.rglob("*.pt")}
    run(tmp_path, *settings, "rounds=21", resume=True)
    written = [file for file in checkpoint.rglob("*.pt") if before.get(file) != file.stat().st_mtime_ns]
    assert len(written) == 1 + 2  # the model and the two drawn clients, but neither frozen head
    assert len(list(checkpoint.glob("round-*.json"))) == 2
    assert len(list(checkpoint.glob("state/*"))) == 2 + 2
    assert len(list(checkpoint.glob("clients/*/*/*"))) <= 12 + 2


def test_a_rounds_writes_do_not_grow_with_the_rounds(tmp_path, monkeypatch):
    from fedsim.records import recorder

    rewritten = []
    monkeypatch.setattr(recorder, "_PUBLISH_SECONDS", 0)
    monkeypatch.setattr(recorder, "_SMALL_JOURNAL_BYTES", 0)
    monkeypatch.setattr(
        recorder, "write_tables", lambda folder, entries, *_, **__: rewritten.append(len(list(entries)))
    )
    run(tmp_path, METHOD[1], "rounds=200", "clients.per_round=1", "local.steps=1", "eval.every=1000")
    assert sum(rewritten) < 20 * 200  # a rewrite in every round would come to 100 rows a round
