"""Tokenization of text in any script, by Unicode character properties alone.

Every script that is written without spaces is caseless. A run of caseless letters may therefore
hold several words, and is also represented by its character n-grams.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache

NGRAM_WIDTHS = range(2, 5)  # display widths: one or two ideographs, or two to four letters
_LETTER_CODE_POINTS = 0x40000  # Unicode's later planes have no letters
_JOINERS = "\u200c\u200d"


def normalize_text(text: str | None) -> str:
    """Return `text` in Unicode NFC, or an empty string for None."""
    return unicodedata.normalize("NFC", text or "")


def split_words(text: str | None) -> list[str]:
    """Split `text` into runs of cased letters and digits, or of caseless letters, with marks."""
    return _compile_word_pattern().findall(normalize_text(text))


def split_graphemes(text: str) -> list[str]:
    return list(map(str, unicodedata.iter_graphemes(text)))


def is_caseless(word: str) -> bool:
    """Return whether `word`, a result of `split_words`, is a run of caseless letters."""
    return word[0] > "\xff" and unicodedata.category(word[0]) == "Lo"  # not the ordinals ª and º


def get_width(character: str) -> int:
    """Return the display width: 2 for an East Asian wide character, and otherwise 1.

    It approximates information content, since an ideograph conveys more than a letter.
    """
    return 2 if unicodedata.east_asian_width(character) == "W" else 1


def generate_ngrams(word: str) -> Iterator[str]:
    """Yield the grapheme n-grams of a caseless `word` whose width is in NGRAM_WIDTHS."""
    if not is_caseless(word):
        return
    graphemes = split_graphemes(word)
    widths = [get_width(grapheme[0]) for grapheme in graphemes]
    for start in range(len(graphemes)):
        ngram, width = "", 0
        for index in range(start, min(start + NGRAM_WIDTHS[-1], len(graphemes))):
            ngram, width = ngram + graphemes[index], width + widths[index]
            if width in NGRAM_WIDTHS:
                yield ngram


@cache
def _compile_word_pattern() -> re.Pattern[str]:
    """Compile the regex of `split_words`, with explicit code point ranges.

    `re` has no classes for Unicode categories, and its `\\w` excludes combining marks.
    """
    # Two characters for each code point, so a match's offset gives its code point.
    categories = "".join(map(unicodedata.category, map(chr, range(_LETTER_CODE_POINTS))))

    def build_character_ranges(category: str) -> str:
        matches = re.compile(f"(?:{category})+").finditer(categories, 2 * 0x100)
        return "".join(
            f"{chr(match.start() // 2)}-{chr(match.end() // 2 - 1)}" for match in matches
        )

    caseless, modifiers, marks = map(build_character_ranges, ("Lo", "Lm", "M[nce]"))
    cased = rf"(?:[a-zA-Z0-9]++|(?=\w)[^_{caseless}])"  # the long class is slow, so it is last
    return re.compile(
        rf"{cased}+(?:[{marks}]+{cased}*)*(?:'(?i:[a-z])\b)?"
        rf"|[{caseless}][{caseless}{modifiers}{marks}{_JOINERS}]*"
    )
