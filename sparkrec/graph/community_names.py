"""Each community's distinctive items, and a short name generated from their features."""

import string
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, chain, count

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc
lazy from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from sparkrec.dataset import item_features, tokenization
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr

# Privacy thresholds: with fewer users, the listed items would disclose individuals' ratings.
MIN_COMMUNITY_MEMBERS = 5
MIN_ITEM_USERS = 3

NAMING_ITEM_COUNT = 20  # the number of top distinctive items from which a name is generated
BACKGROUND_SAMPLE_SIZE = 5_000  # items sampled to estimate a phrase's catalogue frequency
PHRASE_LENGTH_WEIGHTS = (1, 1.9, 2.1)  # for phrases of one, two and three words
MAX_NAME_LENGTH = 48  # graphemes
MIN_PHRASE_SHARE = 0.15  # the rank-weighted fraction of those items that must contain a phrase
MIN_PHRASE_LIFT = 1.8
MAX_SUBSTRING_GRAPHEMES = 16
# A substring is redundant if a longer one, or a whole word, is in this fraction of its titles.
SUBSTRING_COVERAGE = 3 / 4
WORD_COVERAGE = 1 / 3


def find_distinctive_items(
    community_item_counts: Csr,
    member_counts: Array,
    item_user_counts: Array,
    user_count: int,
    max_items: int,
) -> Csr:
    """Select each community's `max_items` most over-represented items, by descending score.

    The score is share * log(lift)^2, where share is the fraction of the members who rated the item
    and lift is share divided by that fraction of all users. A community's row may be empty.
    """
    counts = community_item_counts
    community_sizes = member_counts[sparse.get_row_indices(counts)]
    shares = counts.data / np.maximum(community_sizes, 1)
    lifts = shares * user_count / np.maximum(item_user_counts[counts.indices], 1)
    is_anonymous = (community_sizes >= MIN_COMMUNITY_MEMBERS) & (counts.data >= MIN_ITEM_USERS)
    scores = shares * np.log(np.maximum(lifts, 1)) ** 2 * is_anonymous
    score_matrix = sparse.replace_values(counts, scores).sorted_indices()
    return sparse.select_top_k_sparse(score_matrix, max_items)


def generate_names(
    distinctive_items: Csr, item_ids: pa.Array, features: pa.Table | None, reserved_names: list[str]
) -> list[str]:
    """Generate a unique name, not in `reserved_names`, for each row of `distinctive_items`.

    A name consists of the title phrases and labels that are over-represented in the row's top
    items. If there are none, it falls back to a top item's title or id.
    """
    top_items = sparse.truncate_rows(distinctive_items, NAMING_ITEM_COUNT)
    background_items = np.arange(0, len(item_ids), len(item_ids) // BACKGROUND_SAMPLE_SIZE + 1)
    titles, phrases_by_item = _extract_titles_and_phrases(
        np.union1d(top_items.indices, background_items), item_ids, features
    )
    phrase_counts = Counter(
        phrase for item in background_items.tolist() for phrase in phrases_by_item.get(item, ())
    )
    phrase_frequencies = {
        phrase: item_count / len(background_items) for phrase, item_count in phrase_counts.items()
    }
    background_titles = [
        tokenization.normalize_text(titles.get(item)) for item in background_items.tolist()
    ]
    used_names = {name.casefold() for name in reserved_names}
    names = []
    for row in np.split(top_items.indices, top_items.indptr[1:-1])[: top_items.shape[0]]:
        items = row.tolist()
        item_phrases = [dict(phrases_by_item.get(item, {})) for item in items]
        substring_frequencies = {}
        for substring, title_indices in _find_shared_substrings(list(map(titles.get, items))):
            title_count = sum(substring in title for title in background_titles)
            frequency = title_count / len(background_items)
            substring_frequencies[substring] = frequency or 1 / BACKGROUND_SAMPLE_SIZE
            for index in title_indices:
                item_phrases[index][substring] = substring
        key_phrases = _select_key_phrases(item_phrases, phrase_frequencies | substring_frequencies)
        example_titles = [
            titles.get(item) or f"item {item_ids[item].as_py()}" for item in items[:3]
        ]
        candidates = _iter_candidate_names(key_phrases, example_titles)
        name = next(name for name in candidates if name.casefold() not in used_names)
        used_names.add(name.casefold())
        names.append(name)
    return names


def _extract_titles_and_phrases(
    item_indices: Array, item_ids: pa.Array, features: pa.Table | None
) -> tuple[dict[int, str | None], dict[int, dict[str, str]]]:
    """Return the titles and the phrases of `item_indices`, both keyed by item index.

    An item's phrases are its title n-grams and labels, as a map from case-folded to original text.
    """
    titles: dict[int, str | None] = {}
    phrases_by_item: dict[int, dict[str, str]] = {}
    if features is None:
        return titles, phrases_by_item
    feature_ids = features["item"].combine_chunks()
    row_indices = pc.index_in(item_ids.take(item_indices), value_set=feature_ids)
    _, label_columns, _ = item_features.classify_columns(features)
    feature_rows = features.take(row_indices).to_pylist()
    for item, row in zip(item_indices.tolist(), feature_rows, strict=True):
        titles[item] = row.get("title")
        labels = (
            label for column in label_columns for label in item_features.split_labels(row[column])
        )
        phrases = chain(_iter_title_phrases(titles[item]), filter(_is_content_word, labels))
        phrases_by_item[item] = {phrase.casefold(): phrase for phrase in phrases}
    return titles, phrases_by_item


def _iter_title_phrases(title: str | None) -> Iterator[str]:
    """Yield the word n-grams of `title`, up to n = 3, that start and end with a content word."""
    words = item_features.tokenize_text(title)
    for start in range(len(words)):
        for stop in range(start + 1, min(start + len(PHRASE_LENGTH_WEIGHTS), len(words)) + 1):
            if _is_content_word(words[start]) and _is_content_word(words[stop - 1]):
                yield " ".join(words[start:stop])


def _find_shared_substrings(titles: list[str | None]) -> list[tuple[str, set[int]]]:
    """Return the maximal shared substrings of caseless words, each with its titles' indices.

    They approximate word segmentation for a script without spaces. In a script with spaces, the
    whole words make them redundant.
    """
    word_titles: dict[str, set[int]] = {}
    for index, title in enumerate(titles):
        for word in filter(tokenization.is_caseless, tokenization.split_words(title)):
            word_titles.setdefault(word, set()).add(index)
    substring_titles: dict[str, set[int]] = {}
    for word, indices in word_titles.items():
        graphemes = tokenization.split_graphemes(word)
        for start in range(len(graphemes)):
            for substring in accumulate(graphemes[start : start + MAX_SUBSTRING_GRAPHEMES]):
                substring_titles.setdefault(substring, set()).update(indices)
    # A substring of a key is redundant if its title count is at most the key's value.
    redundancy_limits = {
        word: len(indices) / WORD_COVERAGE
        for word, indices in word_titles.items()
        if len(indices) > 1
    }
    shared_substrings = []
    for substring in sorted(substring_titles, key=len, reverse=True):
        title_count = len(substring_titles[substring])
        if title_count < 2 or not _is_content_word(substring):
            continue
        is_redundant = any(
            title_count <= limit and substring in text for text, limit in redundancy_limits.items()
        )
        if not is_redundant:
            redundancy_limits[substring] = title_count / SUBSTRING_COVERAGE
            shared_substrings.append((substring, substring_titles[substring]))
    return shared_substrings


def _is_content_word(word: str) -> bool:
    """Return whether `word` has a display width above 2 and is not a number or a stop word."""
    has_min_width = sum(map(tokenization.get_width, word[:3])) > 2
    return has_min_width and not word.isdecimal() and word.casefold() not in ENGLISH_STOP_WORDS


def _split_terms(phrase: str) -> set[str]:
    """Return the words of `phrase` and the character n-grams of its caseless words."""
    words = phrase.split()
    return {*words, *chain.from_iterable(map(tokenization.generate_ngrams, words))}


def _select_key_phrases(
    item_phrases: list[dict[str, str]], background_frequencies: dict[str, float]
) -> list[str]:
    """Select up to three phrases with no term in common, by greedy weighted set cover.

    `item_phrases` is in rank order. A phrase's gain is log(lift)^2 * its length weight * the weight
    of its items. Each selection divides the weight of the items that it covers by 4.
    """
    item_weights = 1 / (np.arange(len(item_phrases)) + NAMING_ITEM_COUNT / 2)
    item_weights /= item_weights.sum()
    items_by_phrase: dict[str, list[int]] = {}
    for index, phrases in enumerate(item_phrases):
        for phrase in phrases:
            items_by_phrase.setdefault(phrase, []).append(index)
    phrase_scores = {}
    for phrase, indices in items_by_phrase.items():
        share = item_weights[indices].sum()
        lift = share / background_frequencies.get(phrase, 1 / BACKGROUND_SAMPLE_SIZE)
        if len(indices) > 1 and share >= MIN_PHRASE_SHARE and lift >= MIN_PHRASE_LIFT:
            # A label may have more words than there are length weights.
            space_count = min(phrase.count(" "), len(PHRASE_LENGTH_WEIGHTS) - 1)
            # Above a lift of 20 a phrase is only rarer, not more descriptive.
            phrase_scores[phrase] = np.log(min(lift, 20)) ** 2 * PHRASE_LENGTH_WEIGHTS[space_count]
    key_phrases: list[str] = []
    min_gain = 0.0
    while phrase_scores and len(key_phrases) < 3:
        gains = {
            phrase: score * item_weights[items_by_phrase[phrase]].sum()
            for phrase, score in phrase_scores.items()
        }
        best_phrase = max(gains, key=gains.__getitem__)
        if gains[best_phrase] < min_gain:
            break
        min_gain = min_gain or gains[best_phrase] / 4
        covered_items = items_by_phrase[best_phrase]
        key_phrases.append(item_phrases[covered_items[0]][best_phrase])
        item_weights[covered_items] /= 4
        used_terms = _split_terms(best_phrase)
        phrase_scores = {
            phrase: score
            for phrase, score in phrase_scores.items()
            if used_terms.isdisjoint(_split_terms(phrase))
        }
    return key_phrases


def _iter_candidate_names(key_phrases: list[str], example_titles: list[str]) -> Iterator[str]:
    """Yield an infinite sequence of names in order of preference, ending with numbered ones."""
    key_phrases = list(map(_normalize_display_text, key_phrases))
    example_titles = list(map(_normalize_display_text, example_titles))
    names = [", ".join(key_phrases[:phrase_count]) for phrase_count in (2, 3) if key_phrases]
    if key_phrases:
        names += [f"{key_phrases[0]}, like {title}" for title in example_titles]
    names += [f"Like {title}" for title in example_titles]
    names = [_truncate_name(name) for name in names] or ["Mixed tastes"]
    yield from names
    yield from (f"{names[0]} ({suffix})" for suffix in count(2))


def _normalize_display_text(text: str) -> str:
    """Collapse whitespace, and convert all-uppercase `text` to title case."""
    text = " ".join(text.split())
    return string.capwords(text) if text.isupper() else text


def _truncate_name(name: str) -> str:
    """Limit `name` to MAX_NAME_LENGTH graphemes, including a trailing ellipsis."""
    graphemes = tokenization.split_graphemes(name)
    if len(graphemes) <= MAX_NAME_LENGTH:
        return name
    return "".join(graphemes[: MAX_NAME_LENGTH - 3]).rstrip() + "..."
