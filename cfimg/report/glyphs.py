"""Font fallback for figure text in any script."""

from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

_DEFAULT_FONT = "DejaVu Sans"  # bundled with matplotlib


def apply_font_fallback(figure: Figure) -> Figure:
    """Use an installed font that has each character's glyph, or else transliterate it to ASCII."""
    for label in figure.findobj(Text):
        families = {character: _find_font_family(character) for character in label.get_text()}
        if set(families.values()) - {_DEFAULT_FONT}:
            from anyascii import anyascii  # `make gpu` runs on hosts without it

            label.set_text("".join(c if families[c] else anyascii(c) for c in label.get_text()))
            label.set_fontfamily(
                [_DEFAULT_FONT, *sorted(set(families.values()) - {_DEFAULT_FONT, ""})]
            )
    return figure


@cache
def _find_font_family(character: str) -> str:
    if character.isascii():
        return _DEFAULT_FONT
    fonts = sorted(
        font_manager.fontManager.ttflist, key=lambda f: (f.name != _DEFAULT_FONT, f.name)
    )
    # Last Resort has only placeholder glyphs, and matplotlib cannot render color emoji.
    for font in (f for f in fonts if "Last Resort" not in f.name and "Emoji" not in f.name):
        if font.style == "normal" and font_manager.get_font(font.fname).get_char_index(
            ord(character)
        ):
            return font.name
    return ""
