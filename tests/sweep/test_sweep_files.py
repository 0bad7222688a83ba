"""Parsing of sweep files."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfimg.cli.parsing import parse_options
from cfimg.options import GenerateOptions
from cfimg.sweep.distributions import get_grid_values
from cfimg.sweep.plan import read_plan

SWEEP_YAML = """program: generate.py
method: grid
run_cap: 12
parameters:
  alpha:
    values: [0.10, 1.0e-3]
  target:
    values: [3, Größe]
  seed: {min: 1, max: 2}
  decompose: {value: true}
"""


def parse_plan(text, encoding="utf-8"):
    Path("s.yaml").write_bytes(text.encode(encoding))
    return read_plan(Path("s.yaml"), None, 0)


def parse_trial_options(parameter):
    plan = parse_plan(f"program: generate.py\nmethod: grid\nparameters: {{{parameter}}}")
    return [parse_options(GenerateOptions, "", plan.get_arguments(trial)) for trial in plan.trials]


def test_strings_stay_literal_and_numbers_are_parsed():
    names = ["no", "yes", "010", "1.10", "true", "1_0", "12:30", "2024-01-01", "7"]
    assert [
        o.target for o in parse_trial_options(f"target: {{values: [{', '.join(names)}]}}")
    ] == names
    assert [o.seed for o in parse_trial_options("seed: {values: [010, 3]}")] == [10, 3]
    assert [o.decompose for o in parse_trial_options("decompose: {values: [yes, no]}")] == [
        True,
        False,
    ]


def test_plan_values_are_typed():
    plan = parse_plan(SWEEP_YAML)
    assert plan.trials[0].values == {"alpha": 0.1, "target": 3, "seed": 1, "decompose": True}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (SWEEP_YAML, "cp1252"),
        (SWEEP_YAML.replace("\n", "\r\n"), "utf-16"),
        (SWEEP_YAML.replace("grid", "Grid").replace(": ", ":\xa0"), "utf-8"),
        (SWEEP_YAML.replace("  alpha", "\talpha"), "utf-8"),
        (SWEEP_YAML.replace("12", '"12"').replace("max: 2", 'max: "2"'), "utf-8"),
    ],
)
def test_plan_is_independent_of_encoding_and_whitespace(text, encoding):
    assert parse_plan(text, encoding).trials == parse_plan(SWEEP_YAML).trials


@given(st.integers(0, 20), st.integers(1, 20), st.sampled_from([0.05, 0.1, 0.25, 1]))
def test_q_uniform_grid_matches_wandb(start, span, step):
    low, high = start / 10, (start + span) / 10
    spec = {"distribution": "q_uniform", "min": low, "max": high, "q": step}
    assert get_grid_values("x", spec) == pytest.approx(np.arange(low, high, step).tolist())
