"""TF-IDF vectorization of item features: text, categorical labels and quantile-binned numbers.

The three term types are normalized separately, so each has the same weight in an item's vector
regardless of its number of terms.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
lazy import pandas as pd
lazy from sklearn.feature_extraction.text import CountVectorizer

from sparkrec.dataset import tokenization
from sparkrec.linalg import sparse
from sparkrec.linalg.sparse import Array, Csr

MAX_TERMS = 4_096  # the content model solves a dense linear system of this size
SAMPLE_ITEM_COUNT = 100_000  # the maximum number of items on which the vocabulary is fitted
MAX_TOKEN_LENGTH = 40  # words and labels are truncated to this many characters
MAX_LABEL_WORDS = 4  # a column whose values average more words than this is free text
CASELESS_WORD_WIDTH = 5  # the assumed display width of a word in a script without spaces
QUANTILE_BIN_COUNT = 12  # equal-frequency bins per numeric column
# The first character of a term identifies its type.
WORD_PREFIX, LABEL_PREFIX, NUMBER_PREFIX = TERM_PREFIXES = ("w", "l", "n")


def tokenize_text(text: str | None) -> list[str]:
    """Split `text` into words of at most MAX_TOKEN_LENGTH characters, preserving case."""
    return [word[:MAX_TOKEN_LENGTH] for word in tokenization.split_words(text)]


def split_labels(text: str | None) -> list[str]:
    """Split `text` at `|` into stripped, non-empty labels of at most MAX_TOKEN_LENGTH."""
    labels = map(str.strip, tokenization.normalize_text(text).split("|"))
    return [label[:MAX_TOKEN_LENGTH] for label in labels if label]


def classify_columns(features: pa.Table) -> tuple[list[str], list[str], list[str]]:
    """Return the names of the (text, label, numeric) columns of `features`, other than `item`."""
    text_columns: list[str] = []
    label_columns: list[str] = []
    numeric_columns: list[str] = []
    for name in features.drop_columns("item").column_names:
        if pa.types.is_floating(features[name].type):
            numeric_columns.append(name)
        elif name == "title" or _is_free_text(features[name].drop_null()[:1_000].to_pylist()):
            text_columns.append(name)
        else:
            label_columns.append(name)
    return text_columns, label_columns, numeric_columns


def _is_free_text(values: list[str]) -> bool:
    """Return whether the `|`-separated parts of `values` average over MAX_LABEL_WORDS words."""
    parts = [part for value in values for part in value.split("|")]
    caseless_width = sum(
        tokenization.get_width(grapheme[0])
        for part in parts
        for word in filter(tokenization.is_caseless, tokenization.split_words(part))
        for grapheme in tokenization.split_graphemes(word)
    )
    # Mostly distinct values give few terms as labels, so their words are assumed to be short.
    is_mostly_distinct = 2 * len(set(parts)) > len(parts)
    word_width = tokenization.NGRAM_WIDTHS[0] if is_mostly_distinct else CASELESS_WORD_WIDTH
    word_count = max(sum(len(part.split()) for part in parts), caseless_width / word_width)
    return word_count > MAX_LABEL_WORDS * len(parts)


@dataclass(frozen=True)
class Vocabulary:
    """A fitted TF-IDF vectorizer: the column types, numeric bins, terms and term weights."""

    storage_keys = (
        "text_columns",
        "label_columns",
        "numeric_columns",
        "bin_edges",
        "terms",
        "idf_weights",
    )

    text_columns: Array
    label_columns: Array
    numeric_columns: Array
    bin_edges: Array  # numeric columns x (QUANTILE_BIN_COUNT - 1)
    terms: Array
    idf_weights: Array  # sqrt(1 + log(item count / document frequency)) for each term

    @staticmethod
    def from_features(features: pa.Table) -> Vocabulary:
        """Fit on `features`, keeping the MAX_TERMS most frequent terms that occur in 2+ items.

        The resulting vocabulary may be empty.
        """
        sample = features.take(np.arange(0, len(features), len(features) // SAMPLE_ITEM_COUNT + 1))
        text_columns, label_columns, numeric_columns = classify_columns(sample)
        bin_edges = [_compute_bin_edges(_parse_numbers(sample, name)) for name in numeric_columns]
        empty_vocabulary = Vocabulary(
            text_columns=np.array(text_columns, str),
            label_columns=np.array(label_columns, str),
            numeric_columns=np.array(numeric_columns, str),
            bin_edges=np.array(bin_edges),
            terms=np.zeros(0, str),
            idf_weights=np.zeros(0, np.float32),
        )
        documents = list(empty_vocabulary._iter_documents(sample))
        if not any(documents):
            return empty_vocabulary
        vectorizer = CountVectorizer(analyzer=list, binary=True)
        document_counts = np.asarray(vectorizer.fit_transform(documents).sum(axis=0)).ravel()
        # `max_features` is not used, because its tie-breaking differs between processors.
        term_indices = np.argsort(-document_counts, kind="stable")[:MAX_TERMS]
        term_indices = term_indices[document_counts[term_indices] > 1]
        idf_weights = np.sqrt(1 + np.log(len(sample) / document_counts[term_indices]))
        terms = vectorizer.get_feature_names_out()[term_indices].astype(str)
        return replace(empty_vocabulary, terms=terms, idf_weights=idf_weights.astype(np.float32))

    def vectorize_features(self, features: pa.Table) -> Csr:
        """Return items x terms with unit-norm rows. An item with no known term has an empty row."""
        if not len(self.terms) or not len(features):
            return sparse.build_empty(len(features), len(self.terms))
        vectorizer = CountVectorizer(analyzer=list, binary=True, vocabulary=self.terms.tolist())
        occurrences = vectorizer.transform(self._iter_documents(features))
        row_indices, term_indices = sparse.get_row_indices(occurrences), occurrences.indices
        term_types = np.array([TERM_PREFIXES.index(term[0]) for term in self.terms])[term_indices]
        row_type_keys = row_indices.astype(np.int64) * len(TERM_PREFIXES) + term_types
        values = self.idf_weights[term_indices]
        # L2-normalize each term type within a row, and then the whole row.
        for group_keys in (row_type_keys, row_indices):
            values = values / np.sqrt(np.bincount(group_keys, values**2))[group_keys]
        return sparse.replace_values(occurrences, values.astype(np.float32))

    def to_arrays(self) -> dict[str, Array]:
        """Return the fields, keyed by the corresponding `storage_keys`."""
        arrays = (getattr(self, field.name) for field in fields(self))
        return dict(zip(self.storage_keys, arrays, strict=True))

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> Vocabulary:
        """Restore a vocabulary from the result of `to_arrays`."""
        return Vocabulary(*(arrays[key] for key in Vocabulary.storage_keys))

    def _iter_documents(self, features: pa.Table) -> Iterator[list[str]]:
        """Return an iterator over each item's terms. Columns absent from `features` are skipped."""
        column_terms: list[Iterator[list[str]]] = [([] for _ in range(len(features)))]
        column_map = _match_columns(
            features, np.concatenate([self.text_columns, self.label_columns, self.numeric_columns])
        )
        for name in filter(column_map.__contains__, self.text_columns.tolist()):
            column_terms.append(map(_extract_text_terms, _get_strings(features, column_map[name])))
        for name in filter(column_map.__contains__, self.label_columns.tolist()):
            column_terms.append(_iter_label_terms(name, _get_strings(features, column_map[name])))
        for name, bin_edges in zip(self.numeric_columns.tolist(), self.bin_edges, strict=True):
            if name in column_map:
                values = _parse_numbers(features, column_map[name])
                column_terms.append(_iter_numeric_terms(name, values, bin_edges))
        return (list(chain(*item_terms)) for item_terms in zip(*column_terms, strict=True))


def _match_columns(features: pa.Table, training_columns: Array) -> dict[str, str]:
    """Map each of `training_columns` to the column of `features` with the same name, if any.

    An exact match has priority. Otherwise case, spacing and punctuation are ignored.
    """

    def normalize_column_name(name: str) -> str:
        return "".join(tokenization.split_words(name.casefold()))

    training_names, input_names = training_columns.tolist(), features.column_names
    unmatched_names = {
        normalize_column_name(name): name
        for name in input_names
        if name not in (*training_names, "item")
    }
    matches = {
        name: name if name in input_names else unmatched_names.get(normalize_column_name(name))
        for name in training_names
    }
    return {name: match for name, match in matches.items() if match is not None}


def _get_strings(features: pa.Table, column_name: str) -> list[str | None]:
    return features[column_name].cast(pa.string()).to_pylist()


def _parse_numbers(features: pa.Table, column_name: str) -> Array:
    """Convert a column to floats, with NaN for text, which a later input file may contain."""
    return pd.to_numeric(features[column_name].to_pandas(), errors="coerce").to_numpy(float)


def _compute_bin_edges(values: Array) -> Array:
    """Compute the interior quantile edges of the finite `values`, or zeros if there are none."""
    finite_values = values[np.isfinite(values)]
    quantile_levels = np.arange(1, QUANTILE_BIN_COUNT) / QUANTILE_BIN_COUNT
    if not len(finite_values):
        return np.zeros(len(quantile_levels))
    return np.quantile(finite_values, quantile_levels, method="lower")


def _extract_text_terms(text: str | None) -> list[str]:
    """Return the case-folded unigrams, bigrams, character n-grams and number bins of `text`."""
    tokens = tokenization.split_words(text and text.casefold())
    words = [token[:MAX_TOKEN_LENGTH] for token in tokens]
    terms = words + [f"{left} {right}" for left, right in pairwise(words)]
    terms += chain.from_iterable(map(tokenization.generate_ngrams, tokens))
    # A year or a size is in two overlapping bins of each width, so nearby values share terms.
    for number in (int(word) for word in words if word.isdecimal() and len(word) in (3, 4)):
        terms += [
            f"#{bin_width} {(number + offset) // bin_width * bin_width - offset}"
            for bin_width in (4, 16)
            for offset in (0, bin_width // 2)
        ]
    return [WORD_PREFIX + term for term in terms]


def _iter_label_terms(column_name: str, texts: list[str | None]) -> Iterator[list[str]]:
    """Yield each item's case-folded labels, qualified by `column_name`."""
    for text in texts:
        yield [f"{LABEL_PREFIX}{label.casefold()}|{column_name}" for label in split_labels(text)]


def _iter_numeric_terms(column_name: str, values: Array, bin_edges: Array) -> Iterator[list[str]]:
    """Yield, for each value, terms for its bin and for the three 3-bin windows that contain it.

    Nearby values therefore share terms. A non-finite value has no terms.
    """
    # The two indices differ only for a value on an edge, which separates a rare 1 from many 0s.
    left_indices = np.searchsorted(bin_edges, values, "left")
    bin_indices = (left_indices + np.searchsorted(bin_edges, values, "right")) // 2
    for bin_index, is_finite in zip(bin_indices.tolist(), np.isfinite(values), strict=True):
        bin_keys = (f"={bin_index}", *range(bin_index - 1, bin_index + 2)) if is_finite else ()
        yield [f"{NUMBER_PREFIX}{bin_key}|{column_name}" for bin_key in bin_keys]
