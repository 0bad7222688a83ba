"""Counterfactuals of tables: feasibility, actionability and model types."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from test_closed_form import Linear
from torch import nn

import cfimg
import cfimg.linear
from cfimg.domains.columns import CategoricalEncoding


def create_applicants(count=400, seed=0):
    rng = np.random.default_rng(seed)
    age = rng.integers(18, 70, count)
    income = (np.exp(rng.normal(7, 0.7, count)) + 20 * age).round(2)
    return pd.DataFrame(
        {
            "age": age.astype("int8"),
            "income": income,
            "score": 300 + 0.05 * income + rng.normal(0, 9, count),
            "job": rng.choice(["clerk", "=chef", "none"], count, p=[0.6, 0.3, 0.1]),
            "owner": rng.random(count) < 0.3,
            "region": pd.Categorical(rng.choice([3, 10, 40], count)),
            "cars": rng.integers(3, size=count).astype(float),
            "country": "here",
            "version": 2,
        },
        index=[f"p{number}" for number in range(count)],
    )


ROWS = create_applicants()


def create_loan_model(prior, **weights):
    """Return a module that is linear in the features and rejects about 80% of the rows."""
    weight = torch.zeros(prior.shape)
    for name, value in (weights or {"income": 20, "score": 20, "age": 2, "owner": 1}).items():
        weight[prior.domain.columns.feature_slices[name].start] = value
    return Linear(weight, -(prior.features(ROWS) @ weight).quantile(0.8), nn.Identity())


def select_rejected_rows(model, prior, count=12):
    return ROWS[model(prior.features(ROWS))[:, 1].numpy() < 0][:count]


@pytest.fixture(scope="module")
def prior():
    base_prior = cfimg.fit_table(ROWS, immutable=["age", "region"], non_actionable="score")
    return cfimg.fit_vae(base_prior, ROWS, epochs=40)


COMBINATIONS = [
    (method, search)
    for method in ("wachter", "wachter-l1", "joint", "vae", "vae-joint")
    for search in ("adam", "dice", "face", "spheres", "sample")
    if search != "sample" or "joint" in method
]


@pytest.mark.parametrize(("method", "search"), COMBINATIONS)
def test_returned_rows_are_feasible_and_valid(prior, method, search):
    model, count = create_loan_model(prior), 1 if search == "adam" else 2
    references = select_rejected_rows(model, prior).assign(note="kept")[
        ["note", *ROWS.columns[::-1]]
    ]
    settings = {"method": method, "search": search, "count": count, "confidence": 0.6}

    result = cfimg.explain(model, references, 1, prior=prior, data=ROWS, **settings)

    rows, before = result.rows, references.loc[references.index.repeat(count)]
    assert rows.dtypes.equals(references.dtypes)
    unchanged_columns = ["note", "age", "region", "country", "version"]
    pd.testing.assert_frame_equal(
        rows[unchanged_columns], before[unchanged_columns], check_exact=True
    )
    assert rows["job"].isin(ROWS["job"]).all()
    assert rows["cars"].isin([0, 1, 2]).all()
    assert (rows["income"] == rows["income"].round(2)).all()
    for name in ("income", "score"):
        assert rows[name].between(ROWS[name].min(), ROWS[name].max()).all()
    probability = model(prior.features(rows)).softmax(1)[:, 1]
    torch.testing.assert_close(probability, result.probability)
    assert torch.equal(result.valid, probability >= 0.6)
    assert result.valid.all()


def test_encoding_matches_carla_and_appendix_g2(prior):
    features = prior.features(ROWS)
    ages = (ROWS["age"] - 18) / (ROWS["age"].max() - 18)
    np.testing.assert_allclose(features[:, 0], ages, atol=1e-6)
    np.testing.assert_array_equal(features[:, 3:6], pd.get_dummies(ROWS["job"]))
    np.testing.assert_array_equal(features[:, 6], ROWS["owner"])

    jobs, mean = (
        prior.domain.columns.feature_slices["job"],
        prior.gaussian.model.compute_center(np.zeros(prior.shape), 0),
    )
    fractions = ROWS["job"].value_counts(normalize=True).sort_index()
    np.testing.assert_allclose(mean[jobs], np.log(fractions / (1 - fractions)), atol=1e-6)
    np.testing.assert_allclose(
        prior.gaussian.model.compute_covariance()[jobs, jobs], np.eye(3), atol=1e-9
    )
    points = prior.domain.space.encode(features)
    assert abs(pd.Series(points[:, 1]).skew()) < ROWS["income"].skew() / 2
    paper_features = (points[:, jobs] / 0.01).softmax(1)
    torch.testing.assert_close(paper_features, features[:, jobs])


@given(st.integers(0, 999))
def test_encoding_round_trips(seed):
    rows = create_applicants(30, seed)
    prior = cfimg.fit_table(rows)
    features = prior.features(rows)
    pd.testing.assert_frame_equal(
        prior.domain.columns.decode(features), rows.reset_index(drop=True)
    )
    reconstructed = prior.domain.get_constraints(None, "cpu").apply(
        prior.domain.space.decode(prior.domain.space.encode(features)), features + 9, True
    )[0]
    torch.testing.assert_close(reconstructed, features)


def create_numeric_table(seed, count=500):
    rng = np.random.default_rng(seed)
    mixing = np.eye(4) + 0.5 * rng.normal(size=(4, 4))
    return pd.DataFrame(rng.normal(size=(count, 4)) @ mixing, columns=list("abcd"))


@hypothesis_settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from([0.3, 0.9]))
def test_joint_matches_closed_form_with_immutable_column(seed, alpha):
    rows = create_numeric_table(seed)
    prior = cfimg.fit_table(rows, immutable=["c"], ranges=dict.fromkeys(rows, (-20, 20)))
    values, weight = rows.to_numpy(), np.array([1.0, -2, 0.5, 1])
    covariance = np.cov(values.T) + 1e-4 * np.diag(values.var(0, ddof=1))
    reference = values[(values @ weight).argsort()[100]]
    data = cfimg.linear.Normal(values.mean(0), covariance)
    conditional = cfimg.linear.joint_prior(reference, data, alpha, immutable=[2])
    step = conditional.covariance @ weight
    optimum = conditional.mean + step / math.sqrt(weight @ step / (1 - alpha**2)) / (1 - alpha**2)
    scale = 20 / abs(weight @ (optimum - conditional.mean))
    threshold = max(weight @ optimum, weight @ reference + 0.1)
    optimum += step * (threshold - weight @ optimum) / (weight @ step)
    model = Linear(torch.tensor(scale * weight), -scale * threshold, lambda f: 40 * f - 20)

    frame = pd.DataFrame([reference], columns=rows.columns)
    result = cfimg.explain(model, frame, 1, prior=prior, alpha=alpha, confidence=0.5)

    np.testing.assert_allclose(result.rows.to_numpy()[0], optimum, atol=0.02)


@pytest.mark.parametrize("method", ["wachter", "joint"])
@pytest.mark.parametrize("search", ["adam", "dice", "spheres", "face"])
def test_non_actionable_column_follows_regression_on_parents(method, search):
    rows = create_numeric_table(1)
    graph = pd.DataFrame([("a", "b"), ("b", "c"), ("d", "c")], columns=["cause", "effect"])
    ranges = dict.fromkeys(rows, (-30, 30))
    prior = cfimg.fit_table(rows, graph=graph, non_actionable=["c", "b"], ranges=ranges)
    model = Linear(torch.tensor([0, 0, 200.0, 0]), -101, nn.Identity())  # depends only on c
    before = rows[rows["c"].between(-0.3, 0.2)][:8]
    settings = {"method": method, "search": search, "confidence": 0.5}

    result = cfimg.explain(model, before, 1, prior=prior, data=rows, **settings)

    change = result.rows - before
    for child, parents in (("b", ["a"]), ("c", ["b", "d"])):
        coefficients = np.linalg.lstsq(rows[parents].assign(one=1), rows[child])[0][:-1]
        np.testing.assert_allclose(change[child], change[parents] @ coefficients, atol=3e-3)
    assert (
        result.valid.any() if search == "face" else result.valid.all()
    )  # few rows reach the target


def test_binary_effect_flips_only_with_its_cause():
    rng = np.random.default_rng(0)
    smokes, other = rng.integers(2, size=(2, 600))
    rows = pd.DataFrame({"smokes": smokes, "other": other})
    rows["stains"] = np.where(rng.random(600) < 0.9, smokes, 1 - smokes)
    prior = cfimg.fit_table(rows, graph=[("smokes", "stains")], non_actionable=["stains"])
    model = Linear(torch.tensor([0, 0, -12.0]), 6, nn.Identity())
    before = rows[rows["stains"] == 1].drop_duplicates()
    result = cfimg.explain(model, before, 1, prior=prior)
    assert result.valid.tolist() == (before["smokes"] == 1).tolist()  # smokes=0 cannot decrease
    assert ((result.rows["stains"] == 0) <= (result.rows["smokes"] < before["smokes"])).all()


@pytest.mark.parametrize("search", ["face", "spheres"])
def test_sklearn_pipeline_is_explained(prior, search):
    text = make_column_transformer((OneHotEncoder(), ["job", "country"]), remainder="passthrough")
    forest = make_pipeline(text, RandomForestClassifier(10, random_state=0))
    forest.fit(ROWS, (ROWS["income"] > 2500) | (ROWS["job"] == "none"))
    before = ROWS[~forest.predict(ROWS)][:10]
    result = cfimg.explain(forest, before, 1, prior=prior, search=search, data=ROWS, confidence=0.7)
    assert result.valid.all()
    np.testing.assert_allclose(
        forest.predict_proba(result.rows)[:, 1], result.probability, atol=1e-6
    )


def test_metrics_count_columns(prior):
    model = create_loan_model(prior)
    before = select_rejected_rows(model, prior)
    result = cfimg.explain(model, before, 1, prior=prior, search="spheres", confidence=0.5)
    measures = cfimg.measure(result, model, data=ROWS, labels=ROWS["owner"])

    def is_accepted(rows):
        return model(prior.features(rows))[:, 1].numpy() > 0

    redundant_counts = sum(
        (result.rows[name] != before[name]).to_numpy()
        & is_accepted(result.rows.assign(**{name: before[name]}))
        for name in ROWS
    )
    assert measures["redundancy"].tolist() == redundant_counts.tolist()
    nearest = torch.cdist(result.images.double(), prior.features(ROWS).double()).argsort()[:, :5]
    np.testing.assert_allclose(measures["ynn"], is_accepted(ROWS)[nearest].mean(1), atol=1e-6)


def test_out_of_range_immutable_value_is_preserved(prior):
    model = create_loan_model(prior)
    before = select_rejected_rows(model, prior, 1).assign(age=5, income=0.005)
    for method in ("wachter", "wachter-l1", "joint"):
        rows = cfimg.explain(model, before, 1, prior=prior, method=method).rows
        assert rows["age"].item() == 5
        assert rows["income"].item() >= ROWS["income"].min()


def test_nullable_dtypes_and_integer_categories_are_preserved():
    rows = ROWS[["age", "income", "job", "owner", "cars"]].convert_dtypes()
    prior = cfimg.fit_table(rows, categorical="cars")
    assert prior.domain.columns.encodings["cars"] == CategoricalEncoding((0, 1, 2))
    model = Linear(torch.ones(prior.shape) * torch.arange(9), -22, nn.Identity())
    result = cfimg.explain(model, rows[:20], prior=prior, confidence=0.6)
    assert result.rows.dtypes.equals(rows.dtypes)
    assert torch.equal(prior.features(result.rows), result.images)
    assert len(cfimg.explain(model, rows[:0], prior=prior).rows) == 0


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {"immutable": ["agee"]}, "no column 'agee': use one of age, income"),
        (ROWS, {"immutable": ["age"], "non_actionable": ["age"]}, "both immutable and"),
        (ROWS, {"immutable": ROWS.columns}, "leave one that may be changed"),
        (ROWS, {"graph": [("age", "income"), ("income", "age")]}, "the cycle age → income → age"),
        (ROWS, {"graph": {"age": ["income"]}}, r"give \(cause, effect\) pairs"),
        (ROWS, {"ranges": {"age": (9, 1)}}, "least first"),
        (ROWS.assign(age=np.nan), {}, "'age' has missing values"),
        (ROWS.assign(age=np.inf), {}, "finite range"),
        (ROWS.assign(day=pd.Timestamp(0)), {}, "'day' is datetime"),
        (ROWS[["age", "age"]], {}, "two columns are called 'age'"),
        (create_applicants(600).reset_index(), {}, "drop columns such as 'index'"),
        (ROWS[:1], {}, "at least 2 rows"),
        (ROWS.to_numpy(), {}, "give a pandas DataFrame"),
    ],
)
def test_invalid_table_raises(rows, options, message):
    with pytest.raises(cfimg.CfimgError, match=message):
        cfimg.fit_table(rows, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"images": ROWS[:1].assign(job="pilot")},
            "'job' holds 'pilot', which the prior never saw",
        ),
        ({"images": ROWS[:1].assign(age="40")}, "'age' is .*: give numbers"),
        ({"images": ROWS[:1].drop(columns="age")}, "no column 'age'"),
        ({"images": ROWS.iloc[0]}, "give a DataFrame"),
        ({"prior": None}, "fit_table"),
        ({"method": "class"}, "method 'class' needs images"),
        ({"search": "paper-adam"}, "search 'paper-adam' needs images"),
        ({"robust": 0.1}, "'robust' needs images"),
        ({"frozen": ["age"]}, "immutable="),
        ({"model": nn.Linear(3, 2)}, "prior.features"),
    ],
)
def test_invalid_explain_arguments_raise(prior, changes, message):
    arguments = {"model": create_loan_model(prior), "images": ROWS[:1], "prior": prior} | changes
    with pytest.raises(cfimg.CfimgError, match=message):
        cfimg.explain(**arguments)
