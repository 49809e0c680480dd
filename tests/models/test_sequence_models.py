from contextlib import nullcontext

import pytest
import torch
from support import tiny
from torch.nn import functional as F

from fedsim.config.validation import validate
from fedsim.engine.workers.flops import FlopCounter
from fedsim.errors import BadInput
from fedsim.models.attention import SelfAttention, Sinusoids
from fedsim.models.base import classified, features
from fedsim.models.default import with_default_model
from fedsim.tasks.inputs import Inputs
from fedsim.tasks.needs import Offer

CLASSES = ("a", "b", "c")
TEXT = Inputs((6,), CLASSES, kind="text", dtype="int64", vocabulary=9)
NEXT = Inputs((6,), tuple("012345678"), kind="text", dtype="int64", vocabulary=9, per_position=True)
SERIES = Inputs((2, 11), CLASSES, kind="arrays")
TABLE = Inputs((5,), CLASSES, kind="table")
TEXTS = torch.tensor([[3, 1, 4, 1, 5, 8], [2, 7, 1, 0, 0, 0], [6, 0, 0, 0, 0, 0]])


def build(name, inputs, *options, width=1):
    torch.manual_seed(0)
    return tiny(f"model.name={name}", *(f"model.{option}" for option in options)).model.build_for(inputs, width)


@pytest.mark.parametrize(
    ("name", "options"), [("bag", []), ("cnn1d", []), ("cnn1d", ["kernel=2"]), ("lstm", []), ("transformer", [])]
)
def test_padding_changes_neither_logits_nor_features(name, options):
    model = build(name, TEXT, *options)
    together = features(model, F.pad(TEXTS, (0, 3)))
    for row, text in enumerate(TEXTS):
        alone = features(model, text[None, text > 0])
        torch.testing.assert_close(alone.logits[0], together.logits[row])
        torch.testing.assert_close([stage[0] for stage in alone.stages], [stage[row] for stage in together.stages])
    torch.testing.assert_close(together.embedding, classified(model, TEXTS)[1])
    assert not torch.allclose(model(TEXTS[:1]), model(TEXTS[:1, :-1]))


@pytest.mark.parametrize("name", ["lstm", "transformer"])
def test_the_next_token_is_predicted_from_all_earlier_ones_and_no_later_one(name):
    model = build(name, NEXT)
    whole = model(TEXTS)
    assert whole.shape == (3, 6, 9)
    for length in range(1, 6):
        torch.testing.assert_close(model(TEXTS[:, :length]), whole[:, :length])
    other_start = TEXTS.index_fill(1, torch.tensor(0), 7)
    assert (model(other_start)[0] != whole[0]).any(1).all()


@pytest.mark.parametrize(
    ("name", "inputs"),
    [*((name, TEXT) for name in ("bag", "cnn1d", "lstm", "transformer")), ("lstm", NEXT), ("transformer", NEXT)],
)
def test_a_text_of_padding_alone_gives_finite_outputs_and_gradients(name, inputs):
    model = build(name, inputs)
    outputs = model(torch.zeros(2, 6, dtype=torch.int64))
    outputs.square().sum().backward()
    assert outputs.isfinite().all() and all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("shape", [(2, 11), (7,), (3, 1)])
@pytest.mark.parametrize("name", ["linear", "mlp", "cnn1d", "lstm", "transformer"])
def test_a_series_gives_logits_and_stages_that_end_in_the_classifiers_input(name, shape):
    model, series = build(name, Inputs(shape, CLASSES, kind="arrays")), torch.randn(4, *shape)
    seen = features(model, series)
    assert seen.logits.shape == (4, 3) and all(stage.dim() == 4 for stage in seen.stages)
    torch.testing.assert_close(seen.embedding, classified(model, series)[1])


def test_the_stages_of_a_series_have_channels_first():
    stages = features(build("cnn1d", SERIES, "channels=[7, 8, 9]"), torch.randn(4, 2, 11)).stages
    assert [tuple(stage.shape[1:]) for stage in stages] == [(7, 5, 1), (8, 2, 1), (9, 1, 1)]


@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_torchs(causal):
    torch.manual_seed(0)
    attention, x, real = SelfAttention(8, 2, causal=causal), torch.randn(3, 6, 8), TEXTS > 0
    theirs = torch.nn.MultiheadAttention(8, 2, batch_first=True)
    layers = attention.query, attention.key, attention.value
    theirs.load_state_dict(
        {f"in_proj_{part}": torch.cat([getattr(layer, part) for layer in layers]) for part in ("weight", "bias")}
        | attention.output.state_dict(prefix="out_proj.")
    )
    later = torch.ones(6, 6, dtype=torch.bool).triu(1) if causal else None
    torch.testing.assert_close(attention(x, real)[real], theirs(x, x, x, ~real, attn_mask=later)[0][real])


def test_positions_are_the_papers_sines_and_cosines():
    angles = torch.arange(5)[:, None] / torch.tensor([1, 100])
    expected = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
    torch.testing.assert_close(Sinusoids()(torch.zeros(1, 5, 4))[0], expected)


@pytest.mark.parametrize(("name", "inputs"), [("mlp", TABLE), ("bag", TEXT), ("cnn1d", TEXT)])
def test_a_narrow_model_is_the_full_one_without_its_other_units(name, inputs):
    full, narrow = build(name, inputs), build(name, inputs, width=0.5)
    for whole, part in zip(full.state_dict().values(), narrow.state_dict().values(), strict=True):
        whole.zero_()[tuple(map(slice, part.shape))] = part
    samples = TEXTS if inputs.vocabulary else torch.randn(3, 5)
    torch.testing.assert_close(narrow(samples), full(samples))
    assert narrow.classifier.in_features * 2 == full.classifier.in_features


@pytest.mark.parametrize(
    ("name", "inputs", "reason"),
    [
        ("linear", TEXT, "real numbers"),
        ("bag", SERIES, "tokens"),
        ("bag", NEXT, "one prediction"),
        ("cnn1d", NEXT, "one prediction"),
        ("lstm", TABLE, "series"),
        ("transformer", Inputs((1, 8, 8), CLASSES), "series"),
        ("vit", SERIES, "images"),
    ],
)
def test_a_model_is_refused_for_data_that_it_cannot_read(name, inputs, reason):
    settings = tiny(f"model.name={name}")
    with pytest.raises(BadInput, match=f"{name} needs .*{reason}"):
        Offer(settings.task, inputs).require("model", name, settings.model.task_needs)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("{name: lstm, levels: a-d}", "lstm cannot be made narrower"),
        ("{name: vit, heads: 5}", "multiple of heads"),
        ("{name: mlp, hidden: []}", "model.hidden"),
        ("{name: cnn1d, channels: [8, 0]}", "model.channels"),
    ],
)
def test_impossible_options_are_refused(section, message):
    with pytest.raises(BadInput, match=message):
        tiny(f"model={section}")


@pytest.mark.parametrize(("inputs", "name"), [(TABLE, "mlp"), (SERIES, "mlp"), (TEXT, "bag"), (NEXT, "lstm")])
def test_the_default_model_suits_the_data_and_a_named_one_stays(inputs, name):
    assert with_default_model(tiny("model=null"), inputs).model.name == name
    assert with_default_model(tiny("model.name=mlp"), inputs).model.name == "mlp"


def test_the_default_model_gets_the_options_that_were_given_even_where_they_are_the_mlps_defaults():
    assert with_default_model(validate({"model": {"hidden": 64}}), NEXT).model.hidden == 64
    with pytest.raises(BadInput, match=r"model\.hidden: bag has no such option"):
        with_default_model(validate({"model": {"hidden": [200, 200]}}), TEXT)


@pytest.mark.parametrize("name", ["bag", "cnn1d", "lstm", "transformer"])
def test_a_model_trains_in_bf16(name):
    model = build(name, TEXT)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(TEXTS)
    rounded.float().sum().backward()
    torch.testing.assert_close(rounded.float(), model(TEXTS), rtol=0, atol=0.03)


def torchs_transformer():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 32, dropout=0, batch_first=True)
    return torch.nn.Sequential(torch.nn.Embedding(9, 8), layer, torch.nn.Linear(8, 9))


# The products at each of a text's 6 positions: a block has four matrices of 8 x 8, two of 8 x 32, scores and values.
BLOCK = 4 * 8 * 8 + 2 * 8 * 32 + 2 * 6 * 8


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("make", "products"),
    [
        (lambda: build("lstm", NEXT, "embedding=3", "hidden=5"), 6 * (4 * 5 * (3 + 5) + 4 * 5 * (5 + 5) + 5 * 9)),
        (lambda: build("transformer", NEXT, "hidden=8", "layers=1"), 6 * (BLOCK + 8 * 9)),
        (torchs_transformer, 6 * (BLOCK + 8 * 9)),
        (lambda: build("cnn1d", TEXT, "embedding=2", "channels=[4]"), 6 * 2 * 5 * 4 + 4 * 3),
    ],
    ids=["lstm", "transformer", "torch's", "cnn1d"],
)
def test_operations_are_counted_as_by_hand(make, products, mode):
    model, forwards = make().train(mode is nullcontext), 2 * products * len(TEXTS)
    with mode(), FlopCounter() as counter:
        outputs = model(TEXTS)
    assert counter.flops == forwards
    if mode is nullcontext:
        with counter:
            outputs.sum().backward()
        again = 2 * 6 * 6 * 8 * len(TEXTS) if make is torchs_transformer else 0  # fused attention makes its scores anew
        assert counter.flops == 3 * forwards + again
