"""Each metric, added up over batches of any size, against scikit-learn's of all predictions at once."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

import fedsim
from fedsim.tasks.metrics import R2, Accuracy, Auc, BalancedAccuracy, MacroF1, Mae, Perplexity, Rmse
from fedsim.tasks.scores import Score

SEEDS, BATCHES = st.integers(0, 2**32 - 1), st.integers(1, 40)


def in_batches(metric, outputs, targets, size):
    pairs = zip(torch.tensor(outputs).split(size), torch.tensor(targets).split(size), strict=True)
    total = sum((Score(statistics={"it": metric.statistics(*pair)}) for pair in pairs), Score())
    return metric.value(total.statistics["it"])


def softmax(logits):
    return torch.tensor(logits).double().softmax(1).numpy()


@given(SEEDS, BATCHES, st.integers(2, 5))
def test_metrics_of_classes(seed, size, classes):
    rng = np.random.default_rng(seed)
    labels = np.concatenate([np.arange(classes), rng.integers(classes, size=25)])
    logits = rng.normal(size=(8, classes)).astype(np.float32)[rng.integers(8, size=len(labels))]  # with ties
    guesses, shares = logits.argmax(1), softmax(logits)
    expected = {
        Accuracy: reference.accuracy_score(labels, guesses),
        BalancedAccuracy: reference.balanced_accuracy_score(labels, guesses),
        MacroF1: reference.f1_score(labels, guesses, average="macro"),
        Auc: reference.roc_auc_score(labels, shares[:, 1] if classes == 2 else shares, multi_class="ovr"),
        Perplexity: math.exp(reference.log_loss(labels, shares)),
    }
    assert {metric: in_batches(metric(), logits, labels, size) for metric in expected} == pytest.approx(expected)


@given(SEEDS, BATCHES)
def test_metrics_of_several_labels(seed, size):
    rng = np.random.default_rng(seed)
    true = np.vstack([np.eye(3), rng.random((20, 3)) < 0.3]).astype(np.float32)
    logits = rng.integers(-3, 3, true.shape).astype(np.float32)
    expected = {
        Accuracy: 1 - reference.hamming_loss(true, logits > 0),
        MacroF1: reference.f1_score(true, logits > 0, average="macro"),
        Auc: reference.roc_auc_score(true, logits),
    }
    assert {metric: in_batches(metric(), logits, true, size) for metric in expected} == pytest.approx(expected)


@given(SEEDS, BATCHES, st.integers(1, 3), st.sampled_from([0, 1e9]))
def test_metrics_of_numbers_also_far_from_zero(seed, size, columns, offset):
    true, predicted = offset + np.random.default_rng(seed).normal(size=(2, 30, columns))
    expected = {
        Rmse: reference.root_mean_squared_error(true, predicted),
        Mae: reference.mean_absolute_error(true, predicted),
        R2: reference.r2_score(true, predicted),
    }
    found = {metric: in_batches(metric(), predicted, true, size) for metric in expected}
    assert found == pytest.approx(expected, abs=1e-6)


def test_macro_f1_leaves_out_a_class_that_neither_occurs_nor_is_predicted():
    labels, guesses = np.array([0, 0, 1, 1]), np.array([0, 2, 1, 1])
    found = in_batches(MacroF1(), np.eye(5)[guesses], labels, 3)
    assert found == pytest.approx(reference.f1_score(labels, guesses, average="macro")) == (2 / 3 + 1 + 0) / 3


def test_auc_keeps_the_order_of_probabilities_that_round_to_one():
    logits = np.array([[0, 800], [0, 900]], np.float32)
    assert in_batches(Auc(), logits, np.array([0, 1]), 2) == 1


def test_what_is_undefined_is_not_a_number():
    assert math.isnan(in_batches(Auc(), np.eye(2), np.array([1, 1]), 2))
    assert math.isnan(in_batches(R2(), np.array([[1.0], [2.0], [3.0]]), np.full((3, 1), 0.1), 2))


@pytest.mark.parametrize("label", [-100, -1, 3])
def test_a_label_that_names_no_class_has_no_loss_one_by_one_or_in_a_stack(label):
    logits, labels = torch.zeros(2, 3), torch.tensor([1, label])
    expected = torch.tensor([np.log(3), 0], dtype=torch.float32)
    torch.testing.assert_close(fedsim.cross_entropy(logits, labels), expected)
    torch.testing.assert_close(torch.vmap(fedsim.cross_entropy)(logits[None], labels[None])[0], expected)
