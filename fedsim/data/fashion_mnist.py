"""Fashion-MNIST's class names, which its files lack, and the sample of it that comes with the package."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from fedsim.data.convert import convert
from fedsim.data.readers.files import reading
from fedsim.data.source import Size, Source, Split

_NAMES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
CLASSES = {str(label): name for label, name in enumerate(_NAMES)}
MINI_FILE = Path(__file__).parent / "embedded" / "fashion-mnist-mini.npz"


@lru_cache(4)
def read_mini(size: Size | None = None) -> Source:
    """Reads the embedded sample, stretched to any `size`, once in each process. The arrays are read-only."""
    with reading(MINI_FILE, mend="Install fedsim again."), np.load(MINI_FILE) as file:
        arrays = dict(file)
    if size:
        arrays |= {name: convert(own, *size, 1) for name, own in arrays.items() if name.endswith("_images")}
    for array in arrays.values():
        array.flags.writeable = False  # every run of this process shares it
    return Source(
        train=Split(arrays["train_images"], arrays["train_labels"]),
        test=Split(arrays["test_images"], arrays["test_labels"]),
        classes=_NAMES,
        proxy=arrays["proxy_images"],
        proxy_is_apart=True,
    )
