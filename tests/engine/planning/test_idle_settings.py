"""Each setting, changed alone, gives other results or a message that names it."""

import pytest
from support import TINY, results, tiny

import fedsim
from fedsim.config.defaults import defaults_of
from fedsim.config.files import flatten
from fedsim.config.loading import load_config
from fedsim.config.validation import validate
from fedsim.engine.run import resolve

SMALL = "rounds=2", "data={train_limit: 60, test_limit: 30}", "local.batch_size=8"
# Another value for every setting that is not an option of a choice.
OTHER = {
    "seed": 1,
    "rounds": 1,
    "algorithm": {"name": "fedprox"},
    "task": {"name": "regression"},
    "stop": {"patience": 1, "target": 0.001, "sim_seconds": 1e-9},
    "data": {
        "proxy": "holdout",
        "proxy_share": 0.3,
        "test_share": 0.3,
        "validation": 0.1,
        "image_size": 7,
        "layout": "class",
        "label_column": "kind",
        "client_column": "site",
        "train_limit": 50,
        "test_limit": 20,
        "normalize": False,
        "kind": "table",
        "test": "missing.npz",
        "split_column": "split",
        "columns": ["a"],
        "input_columns": ["a"],
        "drop_columns": ["a"],
        "categorical_columns": ["a"],
        "missing_values": ["-"],
        "comment_prefix": "x",
        "label_groups": {"a": [1]},
        "client_groups": {"a": [1]},
        "drop_first_category": True,
        "normalize_categories": True,
        "text_column": "a",
        "prompt_column": "a",
        "response_column": "a",
        "tokenizer": "words",
        "vocabulary_size": 50,
        "max_length": 5,
        "file_pattern": "CLASS.wav",
        "test_files": "a.wav",
        "sample_rate": 8000,
        "clip_seconds": 1,
        "mel_bands": 8,
        "synthetic": {"alpha": 1, "beta": 1, "iid": True, "clients": 3, "size_factor": 2, "seed": 1},
    },
    "clients": {
        "count": 5,
        "per_round": 3,
        "fraction": 0.5,
        "weighting": "equal",
        "samples_arrive_over": 2,
        "held_out_share": 0.3,
        "held_out_site": "a",
    },
    "partition": {"name": "iid", "alpha": 5, "capped": True},
    "skew": {
        "groups": 2,
        "label_preference": 0.5,
        "rotation": 20,
        "colour": 0.5,
        "blur": 1,
        "subclasses": 0.9,
        "subclass_count": 3,
        "label_noise": 0.5,
        "label_flips": "pair",
        "sample_noise": 0.1,
        "long_tail": 5,
        "drift": 2,
    },
    "model": {"name": "lenet", "hidden": [8], "levels": "a-f", "stages": ["stage1"], "weights": "missing.pt"},
    "local": {
        "epochs": 2,
        "steps": 1,
        "batch_size": 4,
        "optimizer": "adam",
        "lr": 0.02,
        "momentum": 0.9,
        "weight_decay": 0.1,
        "clip": 0.01,
        "micro_batch": 3,
        "augment": True,
        "schedule": {"name": "step"},
    },
    "distill": {
        "epochs": 2,
        "steps": 1,
        "batch_size": 8,
        "optimizer": "adam",
        "lr": 0.1,
        "momentum": 0.1,
        "weight_decay": 0.1,
        "clip": 1e-4,
        "samples": 32,
        "temperature": 1,
        "ensemble": "logits",
        "batchnorm": "eval",
        "teachers": 1,
        "teacher_weights": "samples",
        "balance": True,
        "prior": list(range(1, 11)),
        "patience": 1,
        "validate_every": 1,
    },
    "world": {
        "devices": "iot",
        "network": "3g",
        "trace": "missing.csv",
        "online_times": "missing.json",
        "speed_scores": "missing.json",
        "gflops": 1,
        "memory_gb": 1e-6,
        "up_mbps": 1,
        "down_mbps": 1,
        "latency_ms": 5,
        "failure": 0.5,
        "availability": 0.5,
        "period": 5,
        "spread": 1,
        "level_by": "gflops",
        "deadline": 1e-3,
        "partial_work": True,
        "over_select": 0.5,
        "edge_servers": 2,
        "edge_mbps": 1,
        "edge_latency_ms": 5,
        "pause": 1,
        "join": [1, 3],
        "leave": [2, 4],
        "energy": True,
        "compute_watts": 1,
        "up_watts": 1,
        "down_watts": 1,
    },
    "asynchrony": {"buffer": 2, "staleness": 3, "server_lr": 0.5},
    "selection": {"name": "size"},
    "compression": {"name": "top-k"},
    "privacy": {"name": "dp-fedavg"},
    "attack": {"name": "scale"},
    "defence": {"name": "median"},
    "eval": {
        "every": 2,
        "metrics": ["auc"],
        "before_distillation": False,
        "clients": 2,
        "per_client": True,
        "client_samples": 5,
        "keep_best": True,
        "ensemble": True,
        "distillation": True,
    },
}
BASES = {
    "fedavg": (),
    "feddf in a world": ("algorithm=feddf", "world.network=4g", "local.optimizer=adam"),
}
_ALWAYS = {"model.weights", "world.trace", "world.level_by", "world.partial_work", "eval.keep_best"}
_ALWAYS |= {"world.online_times", "world.speed_scores", "clients.held_out_site"}
_ALWAYS |= {"task.name", "data.kind", "data.test", "stop.patience"}
REFUSED = {
    "fedavg": _ALWAYS | {"stop.sim_seconds"},
    "feddf in a world": _ALWAYS | {"distill.prior", "distill.patience", "privacy.name"},
}


@pytest.mark.parametrize("base", BASES)
def test_each_setting_changes_the_results_or_is_warned_of(base, tmp_path, caplog):
    settings = *SMALL, "model.hidden=[16, 16]", *BASES[base]
    tree = load_config(TINY, settings)
    expected, silent = results(fedsim.run(tree, out=tmp_path / "base").folder), []
    refused = []
    known = flatten(validate(tree).as_tree())
    for key, value in flatten(OTHER).items():
        if base == "fedavg" and key.startswith("distill."):  # allowed, so that one file serves all methods
            continue
        caplog.clear()
        try:
            found = results(fedsim.run(tree, [f"{key}={value}"], out=tmp_path / key).folder)
        except fedsim.BadInput:
            refused.append(key)
            continue
        if found == expected and value != known.get(key) and key.removesuffix(".a") not in caplog.text:
            silent.append(key)
    assert silent == []
    assert set(refused) == REFUSED[base]


def test_that_covers_every_setting():
    keys = {key for key in defaults_of(validate(load_config(TINY))) if not key.startswith(("engine.", "track."))}
    assert keys - {key.removesuffix(".a") for key in flatten(OTHER)} == {
        "data.source"
    }  # only one ships with the package


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["attack={name: scale, share: 0.05}"], "attack.share is 0.05 of 6 clients, which rounds to no attacker"),
        (["defence=trimmed-mean"], "defence.share is 0.2 of 4 uploads, which trims nothing"),
        (["defence={name: krum, keep: 4}"], "reject none of 4 uploads"),
        (["selection=oort", "clients.per_round=6"], "selection.name: no effect"),
        (["partition={name: quantity, sigma: 2}"], "partition.sigma: no effect"),
        (["algorithm={name: fedcd, mixture: false, components: 2}"], "algorithm.components: no effect"),
        (["algorithm={name: gossip, links: 1}"], "algorithm.links: no effect"),
        (["algorithm={name: lgfedavg, shared_layers: 9}", "model=resnet8"], "algorithm.shared_layers: no effect"),
        (["algorithm=scaffold", "clients.weighting=equal"], "clients.weighting: no effect"),
        (["algorithm=rhfl"], "local.lr, local.momentum: no effect"),
        (["algorithm=fedfd", "distill.temperature=1"], "distill.temperature: no effect"),
        (["algorithm=centralized", "world.devices=iot"], "world.devices: no effect"),
        (["engine.trainers=2"], "engine.trainers: no effect"),
    ],
)
def test_an_idle_setting_is_warned_of(overrides, message, caplog):
    resolve(tiny(*overrides))
    assert message in caplog.text


@pytest.mark.parametrize("algorithm", ["fedavg", "fedcd"])
def test_a_runs_own_config_gets_no_warning(algorithm, tmp_path, caplog):
    first = fedsim.run(
        {key: TINY[key] for key in ("data", "engine")}, ["rounds=1", f"algorithm={algorithm}", *SMALL], out=tmp_path
    )
    resolve(validate(load_config(first.folder / "config.yaml")))
    assert "no effect" not in caplog.text
