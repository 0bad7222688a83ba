"""Building the paper's Cats vs Dogs subset (App. I) from Microsoft's archive."""

import hashlib
import io
import random
import re
import shutil
import zipfile
from pathlib import Path

from PIL import Image

from cfimg.data.downloads import download_file
from cfimg.errors import CfimgError

URL = (
    "https://download.microsoft.com/download/3/E/1/3E1C3F21-ECDB-4869-8368-6DEBA77B919F/"
    "kagglecatsanddogs_5340.zip"
)
SHA256 = "b7974bd00a84a99921f36ee4403f089853777b5ae8d151c76a86e64900334af9"
PER_CLASS = {"train": 4946, "test": 500}
ATTRIBUTION = (
    "Dogs vs. Cats (Asirra): J. Elson, J. Douceur, J. Howell and J. Saul (2007); "
    "Microsoft Research and Petfinder.com. Check its terms before sharing the photographs."
)


def download_dataset(directory: Path) -> None:
    """Download the subset and create `directory`/{train,test}/{cat,dog} atomically."""
    archive_path = directory.with_name(f"{directory.name}.zip")
    download_file(URL, archive_path, SHA256)
    staging_directory = directory.with_name(f".{directory.name}.unpacking")
    shutil.rmtree(staging_directory, ignore_errors=True)
    with zipfile.ZipFile(archive_path) as archive:
        for animal in ("cat", "dog"):
            _extract_class(archive, animal, staging_directory)
    staging_directory.rename(directory)


def _extract_class(archive: zipfile.ZipFile, animal: str, staging_directory: Path) -> None:
    """Extract a seeded sample of the decodable images with at least 64 pixels on each side."""
    pattern = re.compile(rf"PetImages/{animal}/(\d+)\.jpg", re.IGNORECASE)
    members = sorted((int(m[1]), m[0]) for m in map(pattern.fullmatch, archive.namelist()) if m)
    random.Random(0).shuffle(members)
    splits = [split for split, count in PER_CLASS.items() for _ in range(count)]
    seen_digests = set()
    for number, member in members:
        content = archive.read(member)
        digest = hashlib.sha256(content).digest()
        if digest not in seen_digests and _is_valid_image(content):
            seen_digests.add(digest)  # a duplicate could leak from train to test
            path = staging_directory / splits.pop() / animal / f"{animal}.{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            if not splits:
                return
    raise CfimgError(f"the archive has too few valid {animal} images: download it again")


def _is_valid_image(content: bytes) -> bool:
    try:
        with Image.open(io.BytesIO(content), formats=["JPEG", "BMP", "PNG"]) as image:
            image.load()
            return min(image.size) >= 64
    except (OSError, SyntaxError):
        return False
