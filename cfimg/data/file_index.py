"""Resolving table cells to image files."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from cfimg.data.image_files import list_image_files
from cfimg.data.sources import clean_name
from cfimg.data.spreadsheets import normalize_number


def normalize_name(name: str) -> str:
    """Return `name` casefolded, and without an integer's leading zeros, which spreadsheets drop."""
    name = normalize_number(clean_name(name).casefold())
    return (name.lstrip("0") or "0") if name.isdecimal() else name


class FileIndex:
    """The images under a directory, indexed by path (POSIX or Windows), file name and stem."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.paths = directory, list_image_files(directory)
        self._by_path = {path.relative_to(directory).as_posix(): path for path in self.paths}
        self._suffixes = tuple({path.suffix.lower() for path in self.paths} | {".jpg", ".png"})
        self._directory_keys = set(map(normalize_name, {path.parent.name for path in self.paths}))
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for path in self.paths:
            for key in {normalize_name(path.name), normalize_name(path.stem)}:
                self._by_name[key].append(path)

    def has_image_suffix(self, cell: str) -> bool:
        """Return whether `cell` has an image extension. The file need not exist."""
        return cell.lower().endswith(self._suffixes)

    def find_matches(self, cell: str) -> list[Path]:
        """Return the images that match `cell`."""
        name = cell.replace("\\", "/")
        if name in self._by_path:
            return [self._by_path[name]]
        *directories, file_name = name.split("/")
        matches = self._by_name.get(normalize_name(file_name), [])
        # Disambiguate equal file names by their parent directories, innermost first.
        for depth, directory in enumerate(reversed(directories), start=2):
            if len(matches) > 1 or (depth == 2 and directory != "."):
                key = normalize_name(directory)
                matches = [
                    p for p in matches if normalize_name(p.parts[-min(depth, len(p.parts))]) == key
                ]
        return matches

    def find_column_matches(self, cells: Sequence[str]) -> list[list[Path]]:
        """Return the matches of each cell, where paths may have a prefix that does not exist here.

        Such a path matches an image by its trailing components, unless another cell matches it too.
        """
        matches = {cell: self.find_matches(cell) for cell in set(cells)}
        fallbacks = {cell: self._match_suffix(cell) for cell, paths in matches.items() if not paths}
        counts = Counter(path for paths in (matches | fallbacks).values() for path in paths)
        for cell, paths in fallbacks.items():
            if paths and counts[paths[0]] == 1:
                matches[cell] = paths
        return [matches[cell] for cell in cells]

    def _match_suffix(self, cell: str) -> list[Path]:
        if "/" not in cell and "\\" not in cell:
            return []
        cell_path = PureWindowsPath(cell)  # accepts both path separators
        keys = list(map(normalize_name, cell_path.parts[:-1]))
        candidates = self._by_name.get(normalize_name(cell_path.name), [])
        # If the cell's parent directory is indexed, images outside it do not match.
        has_parent = bool(keys) and keys[-1] in self._directory_keys
        depths = {}
        for path in candidates:
            parents = list(map(normalize_name, path.relative_to(self.directory).parts[:-1]))
            if keys[-len(parents) :] == parents or not (parents or has_parent):
                depths[path] = len(parents)
        if depths:
            return [path for path, depth in depths.items() if depth == max(depths.values())]
        return candidates if cell_path.root and not has_parent else []
