"""Detection of the code page of short text that is not UTF-8, such as file names."""

import re
from collections.abc import Sequence

# Windows uses an OEM code page for zip member names, and an ANSI code page for text files.
OEM_CODE_PAGES = ("cp437", "cp850", "cp932", "gbk", "cp949", "cp950", "cp866")
ANSI_CODE_PAGES = ("cp1252", "cp932", "gbk", "cp949", "cp950", "cp1251")

_MAX_SAMPLE_BYTES = 1 << 12
_LATIN_LETTER = "[À-ÖØ-öø-ÿ]"
# An accented letter in a word with ASCII letters, unless it is lowercase before an uppercase one.
_LATIN = (
    rf"(?![ß-ÿ][A-Z])(?:{_LATIN_LETTER}(?={_LATIN_LETTER}?[A-Za-z])|(?<=[A-Za-z]){_LATIN_LETTER})"
    r"|[°µ²³\xa0]"
)
_CYRILLIC = r"(?<![A-Za-z])[\u0410-\u044f\u0401\u0451](?![A-Za-z])"
_WIDE_SYMBOLS = r"\u3000-\u3011\uff01-\uff1f"
# For each code page, a pattern for the characters of its script, and the range of first bytes
# that encode the frequent ones.
_COMMON_CHARACTERS = {
    **dict.fromkeys(["cp437", "cp850", "cp1252"], (_LATIN, range(256))),
    **dict.fromkeys(["cp866", "cp1251"], (_CYRILLIC, range(256))),
    "cp932": (rf"[{_WIDE_SYMBOLS}\u3041-\u30fc\u4e00-\u9fff]", range(0x99)),
    "gbk": (rf"[{_WIDE_SYMBOLS}\u4e00-\u9fff]", range(0xA1, 0xD8)),
    "cp949": (rf"[{_WIDE_SYMBOLS}\uac00-\ud7a3]", range(0xA1, 0xC9)),
    "cp950": (rf"[{_WIDE_SYMBOLS}\u4e00-\u9fff]", range(0xA1, 0xC7)),
}


def is_utf8(data: bytes) -> bool:
    """Return whether `data` is valid UTF-8."""
    return _try_decode_text(data, "utf-8") is not None


def detect_code_page(lines: Sequence[bytes], code_pages: Sequence[str]) -> str:
    """Return the most likely of `code_pages` for `lines`; a tie goes to the earliest.

    charset-normalizer cannot separate code pages by a few characters, so it chooses only among
    those that decode `lines` to the highest fraction of common characters.
    """
    import charset_normalizer

    data = b"\n".join(lines)
    sample = data[: max(data.find(b"\n", _MAX_SAMPLE_BYTES), 0) or None]
    fractions = {
        code_page: _compute_common_fraction(sample.decode(code_page), code_page)
        for code_page in code_pages
        if _try_decode_text(data, code_page) is not None
    }
    candidates = [name for name in fractions if fractions[name] == max(fractions.values())]
    if len(candidates) < 2:
        return (candidates or code_pages)[0]
    matches = charset_normalizer.from_bytes(sample, cp_isolation=candidates)
    scores = {
        name: (match.chaos, -match.coherence)
        for match in matches
        for name in match.could_be_from_charset
    }
    return min(candidates, key=lambda name: scores.get(name, (1, 0)))


def _try_decode_text(data: bytes, encoding: str) -> str | None:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return None


def _compute_common_fraction(text: str, code_page: str) -> float:
    """Return the fraction of the non-ASCII characters of `text` that are common in `code_page`.

    An infrequent character of its script counts half.
    """
    pattern, first_bytes = _COMMON_CHARACTERS[code_page]
    characters = re.findall(pattern, text)
    common_count = sum(character.encode(code_page)[0] in first_bytes for character in characters)
    return (
        (common_count + len(characters))
        / 2
        / max(sum(not character.isascii() for character in text), 1)
    )
