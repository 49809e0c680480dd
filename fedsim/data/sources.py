"""From a data set's name, path or plug-in to its decoded samples."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from fedsim.config import plugins
from fedsim.config.names import match, suggest
from fedsim.data import cache, fashion_mnist
from fedsim.data.arrays import audio, pfllib, synthetic
from fedsim.data.arrays import reading as arrays
from fedsim.data.arrays.datasets import read_dataset
from fedsim.data.arrays.npz import recognise as recognise_npz
from fedsim.data.convert import resized
from fedsim.data.downloads import local_copy
from fedsim.data.named import NAMED
from fedsim.data.readers import cifar, folders, idx, leaf, manifest, parquet, tiny_imagenet
from fedsim.data.readers.files import DetectedSource, ReadOptions, Recogniser, reading
from fedsim.data.separate_test import options_for_test, with_test
from fedsim.data.source import Source
from fedsim.data.tables import reading as tables
from fedsim.data.text import reading as text
from fedsim.errors import BadInput

# Asked in this order, so the layouts that are hardest to mistake come first.
_FORMATS: dict[str, Recogniser] = {
    "an .npz file": recognise_npz,
    "PFLlib's folders": pfllib.recognise,
    "Tiny-ImageNet's zip file or folder": tiny_imagenet.recognise,
    "CIFAR's Python archive or folder": cifar.recognise,
    "a folder of IDX files": idx.recognise,
    "a CSV or Parquet manifest": manifest.recognise,
    "Parquet in the Hugging Face layout": parquet.recognise,
    "LEAF's FEMNIST": leaf.recognise,
    "a folder of images": folders.recognise,
}
# By `data.kind`. Under `auto` these are asked first, and each declines what is, or may be, images.
_OTHER_KINDS: dict[str, Recogniser] = {
    "audio": audio.recognise,
    "text": text.recognise,
    "arrays": arrays.recognise,
    "table": tables.recognise,
}
_TARGETS = {"class": "classes", "labels": "several labels", "numbers": "numbers", "tokens": "next tokens"}
_FORMS: dict[Recogniser, Literal["table", "folders"]] = {
    manifest.recognise: "table",
    parquet.recognise: "table",
    folders.recognise: "folders",
}


def read_source(source: str, wanted: ReadOptions = ReadOptions()) -> Source:  # noqa: B008
    """Reads the data set that a name, an absolute path or a plug-in stands for. The arrays may be read-only."""
    data = _read(source, wanted)
    if wanted.settings.kind not in ("auto", data.kind):
        raise BadInput(f"it is of the kind {data.kind}, and data.kind is {wanted.settings.kind}. Remove data.kind.")
    given = data.about.get("targets") if data.kind in ("arrays", "audio") else None
    if given not in (None, wanted.targets):
        raise BadInput(
            f"its targets are {_TARGETS[given]}, and the task learns {_TARGETS[wanted.targets]}. Change task."
        )
    return data


def with_separate_test(source: Source, wanted: ReadOptions) -> Source:
    """The source with the test split that `data.test` names. The readers of tables and text have added it already."""
    if wanted.settings.test is None or source.kind in ("table", "text"):
        return source
    try:
        return with_test(source, read_source(wanted.settings.test, options_for_test(source, wanted)), wanted)
    except BadInput as error:
        raise BadInput(f"data.test: {error}") from error


def _read(source: str, wanted: ReadOptions) -> Source:
    if plugins.is_data_reference(source):
        decoded = read_dataset(plugins.load(source), wanted)
        return cache.load(cache.store(resized(decoded, wanted.size)))
    if Path(source).is_absolute():
        return _read_path(Path(source), wanted)
    name = match(source, NAMED)
    if name is None:
        raise BadInput(f"'{source}' is not a known data set. {suggest(source, NAMED)} Or give the path of your own.")
    if name == "synthetic":
        options = wanted.settings.synthetic
        return cache.cached([], lambda: synthetic.generate(options), repr(options))
    if name == "fashion-mnist-mini":
        return fashion_mnist.read_mini(wanted.size)
    data = _read_path(local_copy(name), wanted)
    if name == "fashion-mnist":
        return replace(data, classes=tuple(fashion_mnist.CLASSES.get(label, label) for label in data.classes))
    return data


def _read_path(path: Path, wanted: ReadOptions) -> Source:
    with reading(path):
        if not path.exists():
            raise BadInput(f"{path} does not exist. Correct the path, or name one of: {', '.join(NAMED)}.")
        if cache.holds_entry(path):
            return resized(cache.load(path), wanted.size)
        for kind, recognise in _OTHER_KINDS.items():
            if wanted.settings.kind in ("auto", kind) and (found := recognise(path, wanted)):
                return _decoded(found, wanted)
        if wanted.settings.kind not in ("auto", "images"):
            raise BadInput(f"{path} is not in a known format for data.kind={wanted.settings.kind}. Check both.")
        for recognise in _FORMATS.values():
            if found := recognise(path, wanted):
                return replace(_decoded(found, wanted), form=_FORMS.get(recognise, "other"))
    raise BadInput(f"{path} is not a data set in a known format. Give the path of one of these: {'; '.join(_FORMATS)}.")


def _decoded(found: DetectedSource, wanted: ReadOptions) -> Source:
    source = cache.cached(found.files, found.decode, found.key)
    if source.kind != "images" or wanted.size in (None, source.train.inputs.shape[1:3]):
        return source
    return cache.cached(found.files, lambda: resized(source, wanted.size), f"{found.key} {wanted.size}")
