"""YAML loading for configs and sweep files."""

import re
from pathlib import Path
from typing import Any

import yaml

from cfimg.errors import CfimgError
from cfimg.runtime.text import read_text

# Text from a web page has no-break spaces in its indentation and after its colons and dashes.
_STRUCTURAL_WHITESPACE = re.compile(r"^[ \t\xa0]+|(?<=[:,-])\xa0+", re.MULTILINE)
_INDENTATION = re.compile(r"^ +(?=[^\s#])", re.MULTILINE)


class _UniqueKeyLoader(yaml.SafeLoader):
    """Raises on a key with two different values, of which PyYAML would keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping = super().compose_mapping_node(anchor)
        values: dict[str, str] = {}
        for key, value in mapping.value:
            if values.setdefault(str(key.value), str(value.value)) != str(value.value):
                problem = f"{key.value} is given twice, with different values"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return mapping


class _StringLoader(_UniqueKeyLoader):
    """Loads every plain scalar as a string, except the merge key `<<`."""

    yaml_implicit_resolvers = {"<": _UniqueKeyLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012


def read_yaml(path: Path, as_text: bool = False) -> Any:
    """Return the parsed file. With `as_text`, scalars such as `no` and `010` remain strings."""
    text = read_text(path)
    indent = min(_INDENTATION.findall(text), default="  ")
    text = _STRUCTURAL_WHITESPACE.sub(
        lambda match: match[0].replace("\xa0", " ").replace("\t", indent), text
    )
    try:
        return yaml.load(text, _StringLoader if as_text else _UniqueKeyLoader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            cause = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise CfimgError(f"{path} is not valid YAML ({cause}): correct it") from error
