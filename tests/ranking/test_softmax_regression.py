"""Softmax regression, on choices sampled from known weights."""

import numpy as np
import pytest

from sparkrec.ranking import softmax_regression
from tests.ranking.helpers import sample_logit_choices


def test_fit_recovers_the_weights_and_respects_sign_constraints(monkeypatch):
    monkeypatch.setattr(softmax_regression, "PRIOR_STRENGTH", 1)
    design = np.random.default_rng(0).normal(size=(3, 3000, 20)).astype(np.float32)
    examples = sample_logit_choices(np.tensordot([2, -1, 0], design, 1), {}, seed=1)
    inputs = design, examples.candidate_mask, examples.labels, np.zeros(3)
    unconstrained = softmax_regression.fit_softmax_weights(*inputs, np.zeros(3, bool))
    np.testing.assert_allclose(unconstrained, [2, -1, 0], atol=0.1)
    non_negative = softmax_regression.fit_softmax_weights(*inputs, np.ones(3, bool))
    assert non_negative[0] > 1
    assert non_negative[1] == pytest.approx(0, abs=1e-6)
