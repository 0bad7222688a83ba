"""Public tabular datasets, stored under $CFIMG_DATA/tabular."""

import io
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cfimg.data.downloads import download_file
from cfimg.data.splits import create_permutation
from cfimg.errors import CfimgError, require
from cfimg.options import require_choice
from cfimg.runtime.files import get_data_root, lock_file, write_atomically

if TYPE_CHECKING:
    from pandas import DataFrame, Series

CARLA = "https://raw.githubusercontent.com/carla-recourse/cf-data/master"
UCI = "https://archive.ics.uci.edu/static/public"
LUCAS = "http://www.causality.inf.ethz.ch/data"
SHA256 = {
    "adult.csv": "e98ef37848b34919802d9e110718dd02ccbc8ec0369677f92bb1fd40b71eccdc",
    "heloc.csv": "6a668dddbd2b59aed119c0169c562d54ad6a462580ca783628e88cbc59315d41",
    "rice+cammeo+and+osmancik.zip": (
        "fe94e42046b829de21b92b0ffb6a22774fde021328cae799faa802a14e8dbed9"
    ),
}
_RICE_COLUMNS = (
    "Area Perimeter Major_Axis_Length Minor_Axis_Length Eccentricity Convex_Area Extent Class"
)
_GERMAN_COLUMNS = (
    "checking_status duration_months credit_history purpose credit_amount savings employment_since "
    "installment_rate personal_status_sex other_debtors residence_since property age "
    "other_installment_plans housing existing_credits job num_dependents telephone foreign_worker "
    "credit_risk"
)


@dataclass(frozen=True)
class Table:
    """A tabular dataset.

    Attributes:
        rows: [N, D] features, without the label column.
        labels: [N] in {0, 1}, where 1 is the desired outcome.
        test: [N] bool mask of the test rows.
    """

    rows: "DataFrame"
    labels: "Series"
    test: np.ndarray


def _download_cached(url: str, directory: Path) -> Path:
    path = directory / "downloads" / url.rpartition("/")[2]
    download_file(url, path, SHA256.get(path.name))
    return path


def _write_csv(frame: "DataFrame", path: Path) -> None:
    write_atomically(path, frame.to_csv(index=False).encode())


def _get_test_index_path(path: Path) -> Path:
    return path.with_stem(f"{path.stem}_test_rows")


def _fetch_carla(path: Path) -> None:
    """Download a CARLA dataset. Its test file has copies of rows, so recover their indices."""
    import pandas as pd

    name = path.stem.removesuffix("_carla")
    full, test = (
        pd.read_csv(_download_cached(f"{CARLA}/{name}{suffix}.csv", path.parent))
        for suffix in ("", "_test")
    )
    keys = [frame[full.columns].round(6) for frame in (full, test)]
    keys = [key.assign(copy=key.groupby(list(key)).cumcount()) for key in keys]
    test_indices = keys[1].merge(keys[0].reset_index(names="row"))[["row"]]
    require(
        len(test_indices) == len(test),
        f"{name}_test.csv is not part of {name}.csv: fetch them again",
    )
    _write_csv(test_indices, _get_test_index_path(path))
    _write_csv(full, path)


def _fetch_uci(archive: str, member: str, columns: str, separator: str, path: Path) -> None:
    import pandas as pd

    with zipfile.ZipFile(_download_cached(f"{UCI}/{archive}", path.parent)) as files:
        text = files.read(next(name for name in files.namelist() if name.endswith(member)))
    lines = [line for line in text.splitlines() if not line.startswith((b"%", b"@"))]  # ARFF header
    frame = pd.read_csv(io.BytesIO(b"\n".join(lines)), sep=separator, names=columns.split())
    _write_csv(frame, path)


def _fetch_lucas(path: Path) -> None:
    write_atomically(path, _download_cached(f"{LUCAS}/lucas0_train.csv", path.parent).read_bytes())


_fetch_rice = partial(_fetch_uci, "545/rice+cammeo+and+osmancik.zip", ".arff", _RICE_COLUMNS, ",")
_fetch_german = partial(
    _fetch_uci, "144/statlog+german+credit+data.zip", "german.data", _GERMAN_COLUMNS, r"\s+"
)

# (file name, label column, positive label value, download function)
_TABLES: dict[str, tuple[str, str, object, Callable[[Path], None]]] = {
    "adult": ("adult_carla.csv", "income", 1, _fetch_carla),
    "heloc": ("heloc_carla.csv", "RiskPerformance", 1, _fetch_carla),
    "give-me-some-credit": ("give_me_some_credit_carla.csv", "SeriousDlqin2yrs", 1, _fetch_carla),
    "rice": ("rice.csv", "Class", "Osmancik", _fetch_rice),
    "german-credit": ("german_credit.csv", "credit_risk", 1, _fetch_german),
    "lucas": ("lucas0.csv", "Lung_cancer", 0, _fetch_lucas),
}


def load_table(name: str) -> Table:
    """Load a public table, downloading it on first use.

    The test split is CARLA's where there is one, and otherwise a seeded 25% of the rows.

    Args:
        name: adult, heloc, give-me-some-credit, rice, german-credit or lucas.
    """
    require_choice("table", name, list(_TABLES))
    try:
        import pandas as pd
    except ImportError:
        raise CfimgError("tables need pandas: pip install pandas") from None
    file_name, column, positive_value, fetch = _TABLES[name]
    path = get_data_root() / "tabular" / file_name
    if not path.exists():
        with lock_file(path.with_name(f".{name}.lock")):
            if not path.exists():
                fetch(path)
    frame = pd.read_csv(path)
    require(column in frame, f"{path} has no column {column}: delete it to download it again")
    is_test = np.zeros(len(frame), dtype=bool)
    if fetch is _fetch_carla:
        is_test[pd.read_csv(_get_test_index_path(path))["row"]] = True
    else:
        is_test[create_permutation(len(frame), 0)[: len(frame) // 4]] = True
    labels = (frame[column] == positive_value).astype("int64")
    return Table(frame.drop(columns=column), labels, is_test)
