from pathlib import Path

import pytest

from cfimg import CfimgError
from cfimg.cli.parsing import parse_options
from cfimg.options import GenerateOptions, TrainOptions
from cfimg.recipes import select_methods_to_compare
from cfimg.runtime.files import get_bundled_path


def test_flags_override_configs_in_any_position():
    Path("a.yaml").write_text("seed: 1\nclassifier: {lr: 1e-3, epochs: 2}\nprior.rank: 5")
    Path("b.yaml").write_text("seed: 2")
    options = parse_options(
        TrainOptions, "", ["--classifier.epochs=7", "--config", "a.yaml", "--config", "b.yaml"]
    )
    assert (options.seed, options.prior.rank) == (2, 5)
    assert (options.classifier.lr, options.classifier.epochs) == (0.001, 7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["no", "007", "None", "Größe"])
def test_class_names_remain_strings(encoding, name):
    Path("a.yaml").write_bytes(f"target: {name}\r\nalpha: 0.3\r\n".encode(encoding))
    options = parse_options(GenerateOptions, "", ["--config", "a.yaml"])
    assert (options.target, options.alpha) == (name, [0.3])


def test_lists_booleans_and_underscore_flags_parse():
    arguments = (
        "--alpha 0.1 0.2 --alpha 0.1 --method joint --decompose --overwrite=False --steps=None"
    )
    options = parse_options(
        GenerateOptions, "", [*arguments.split(), "--extra_steps=3", "--batch-size=4"]
    )
    configs = select_methods_to_compare(options.method, None, vars(options), {}, ["gaussian"])
    assert [config.options.alpha for config in configs] == [0.1, 0.2]
    assert (options.decompose, options.overwrite, options.steps) == (True, False, None)
    assert (options.extra_steps, options.batch_size) == (3, 4)


def test_blank_value_raises_but_empty_list_parses():
    Path("a.yaml").write_text("images: []")
    assert parse_options(GenerateOptions, "", ["--config", "a.yaml"]).images == []
    Path("a.yaml").write_text("images:")
    with pytest.raises(CfimgError, match="images is empty"):
        parse_options(GenerateOptions, "", ["--config", "a.yaml"])


@pytest.mark.parametrize(
    "path", sorted(get_bundled_path("configs").glob("*.yaml")), ids=lambda p: p.name
)
def test_bundled_configs_resolve_by_name(path):
    expected = parse_options(TrainOptions, "", ["--config", str(path)])
    for name in (path.stem, path.stem.replace("_", "-"), f"configs/{path.name}"):
        assert (
            parse_options(TrainOptions, "", ["--config", name]).as_config() == expected.as_config()
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("classifier: {epoch: 3}", "did you mean classifier.epochs"),
        ("seed: 1.5", "seed must be an integer, got '1.5'"),
        ("seed: [1, 2]", "seed must be a single value"),
        ("seed: [", "not valid YAML"),
        ("size:", "size is empty"),
        ("seed: 1\nseed: 2", "line 2: seed is given twice"),
        ("just words", "must be a mapping"),
    ],
)
def test_invalid_config_raises(text, message):
    Path("a.yaml").write_text(text)
    with pytest.raises(CfimgError, match=message):
        parse_options(TrainOptions, "", ["--config", "a.yaml"])
