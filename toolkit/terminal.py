"""Printing on a console whose encoding lacks Greek letters, such as cp1252."""

import codecs
import io
import sys
import unicodedata

_ERROR_HANDLER = "toolkit.transliterate"
_SYMBOLS = {"−": "-", "→": "->", "±": "+/-", "×": "x", "…": "...", "²": "^2", "─": "-", "│": "|"}


def transliterate_output() -> None:
    """Make standard output and error print γ as "gamma" if their encoding lacks it."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_ERROR_HANDLER)


def print_text(text: str) -> None:
    """Print `text`, such as a user's path, in the same way, without reconfiguring the stream."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, _ERROR_HANDLER).decode(encoding), flush=True)


def _transliterate(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "".join(map(_spell_character, error.object[error.start : error.end])), error.end


def _spell_character(character: str) -> str:
    name = unicodedata.name(character, "")
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    if name.startswith("GREEK"):
        return name.split()[-1].lower().replace("lamda", "lambda")
    return "+" if name.startswith("BOX") else character.encode("unicode_escape").decode()


codecs.register_error(_ERROR_HANDLER, _transliterate)
