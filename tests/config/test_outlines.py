"""The check of the settings that comes before torch is imported says what the full check says."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
from support import FEDSIM, plugin

from fedsim import BadInput
from fedsim.config import outlines
from fedsim.config.loading import load_config, nested
from fedsim.config.registry import KINDS
from fedsim.config.validation import choose, validate

VALUES = -1, 0, 0.5, 3, 1e40, True, None, "3", "auto", "Nonsense", [1], {"a": 1}


def refusal(check, *, in_outline):
    try:
        with outlines.in_use() if in_outline else nullcontext():
            check()
    except BadInput as error:
        return str(error)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_an_outline_refuses_only_what_its_class_does_and_in_the_same_words(kind):
    refused = 0
    for name in kind.names():
        fields = kind.find(name)[1].model_fields
        for section in ({"name": name, option: value} for option in [*fields, "lr"][1:] for value in VALUES):
            if early := refusal(lambda: choose(kind, section), in_outline=True):  # noqa: B023
                late, refused = refusal(lambda: choose(kind, section), in_outline=False), refused + 1  # noqa: B023
                assert late == early or late.endswith("is needed. Give it a value."), section
    assert refused


def test_the_options_of_a_plug_in_are_left_to_the_full_check():
    tree = nested("algorithm", {"name": plugin("methods.py:Raising"), "tally": "a"})
    with outlines.in_use():
        assert validate(load_config(tree)).algorithm.tally == "a"
        assert validate(load_config(tree, ["algorithm=fedprox"])).algorithm.name == "fedprox"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["list"], "mmd_weight=0.1"),
        (["run", "algorithm={name: fedprox, mu: -1}"], "algorithm.mu: should be greater than or equal to 0"),
        (["run", "partition.alhpa=1", "eval.metrics=auc"], "Did you mean 'alpha'?"),
    ],
)
def test_the_list_and_a_faulty_setting_import_neither_torch_nor_ray(arguments, expected):
    ran = subprocess.run([sys.executable, "-X", "importtime", *FEDSIM[1:], *arguments], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert expected in ran.stdout + ran.stderr and "pydantic" in imported and not imported & {"torch", "ray"}
