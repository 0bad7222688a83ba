"""Linear posteriors, compared with golden values and with conditioning the full joint."""

import json

import numpy as np
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

from cfimg import CfimgError
from cfimg.causal import CausalModel
from cfimg.linear import LinearModel, Normal, joint_prior, regularised_prior, wachter_prior

CASES = json.loads((ROOT / "tests/golden_linear.json").read_bytes())["cases"]
PRIORS = {
    "wachter": lambda i, data: wachter_prior(i["x"], i["gamma"]),
    "regularised": lambda i, data: regularised_prior(i["x"], data, i["gamma"]),
    "joint": lambda i, data: joint_prior(i["x"], data, i.get("alpha"), cross_covariance=i.get("W")),
    "joint_immutable": lambda i, data: joint_prior(
        i["x"], data, i["alpha"], immutable=i["immutable"]
    ),
}


@pytest.mark.parametrize(
    "case", [c for c in CASES if c["model"] in PRIORS], ids=lambda c: c["name"]
)
def test_posterior_matches_golden_values(case):
    inputs = case["inputs"]
    assert_golden(PRIORS[case["model"]](inputs, Normal(inputs["mu"], inputs["Sigma"])), case)


@pytest.mark.parametrize("case", [c for c in CASES if c["model"] == "scm"], ids=lambda c: c["name"])
def test_specified_and_fitted_causal_priors_match_golden_values(case):
    inputs = case["inputs"]
    specified = CausalModel(inputs["B"], inputs["c"], inputs["psi"])
    fitted = CausalModel.fit(Normal(case["mu"], case["Sigma"]), np.array(inputs["B"]) != 0)
    for model in (specified, fitted):
        np.testing.assert_allclose(model.compute_covariance(), case["Sigma"], atol=1e-9, rtol=0)
        assert_golden(model.prior(inputs["x"], inputs["node_alpha"]), case)


@pytest.mark.parametrize("case", [c for c in CASES if c["model"] == "joint_immutable"])
def test_complete_graph_with_immutable_root_equals_conditioning(case):
    inputs = case["inputs"]
    model = CausalModel.fit(Normal(inputs["mu"], inputs["Sigma"]), np.tri(4, k=-1, dtype=bool))
    assert_golden(model.prior(inputs["x"], [1, *[inputs["alpha"]] * 3]), case)


def assert_golden(prior, case):
    inputs = case["inputs"]
    posterior = LinearModel(inputs["A"], inputs["b"], inputs["L"]).posterior(
        prior, inputs["y_target"]
    )
    np.testing.assert_allclose(posterior.mean, case["mean"], atol=1e-9, rtol=0)
    np.testing.assert_allclose(posterior.covariance, case["cov"], atol=1e-9, rtol=0)


@given(st.integers(1, 5), st.integers(1, 3), st.floats(0, 0.99), st.integers(0, 2**31))
def test_joint_posterior_equals_dense_conditioning(size, outputs, alpha, seed):
    normal = np.random.default_rng(seed).normal
    root = normal(size=(size, size))
    weights = normal(size=(outputs, size))
    noise = normal(size=(outputs, outputs))
    sigma, noise = root @ root.T + np.eye(size), noise @ noise.T + np.eye(outputs)
    (mean, reference), (bias, target) = normal(size=(2, size)), normal(size=(2, outputs))
    cross_covariance = np.hstack([alpha * sigma, sigma @ weights.T])  # Cov(x′, (x, y′))
    observed_covariance = np.block(
        [
            [sigma, alpha * sigma @ weights.T],
            [alpha * weights @ sigma, weights @ sigma @ weights.T + noise],
        ]
    )
    gain = cross_covariance @ np.linalg.inv(observed_covariance)

    model = LinearModel(weights, bias, np.linalg.inv(noise))
    posterior = model.posterior(joint_prior(reference, Normal(mean, sigma), alpha), target)

    offset = np.concatenate([reference - mean, target - weights @ mean - bias])
    np.testing.assert_allclose(posterior.mean, mean + gain @ offset, atol=1e-8)
    np.testing.assert_allclose(posterior.covariance, sigma - gain @ cross_covariance.T, atol=1e-8)


def test_zero_precision_and_alpha_return_data_and_invalid_joint_raises():
    data = Normal([3, -2], [[4.04, -7.8], [-7.8, 17]])
    posterior = LinearModel([2, -3], 5, precision=0).posterior(joint_prior([-1, 3], data, 0), 10)
    np.testing.assert_array_equal(posterior.mean, data.mean)
    np.testing.assert_array_equal(posterior.covariance, data.covariance)
    with pytest.raises(CfimgError, match="no joint distribution"):
        joint_prior([-1, 3], data, cross_covariance=np.eye(2))
