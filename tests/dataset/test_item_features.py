"""Tokenization and TF-IDF vectorization of item features."""

import io
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from benchmarks import shop
from sparkrec.dataset import item_features
from sparkrec.dataset.item_features import Vocabulary
from tests.dataset.languages import LANGUAGES, generate_products


def build_features(**columns):
    item_count = len(next(iter(columns.values())))
    return pa.table({"item": [str(index) for index in range(item_count)], **columns})


def compute_cosines(features, training_features=None):
    vectors = Vocabulary.from_features(training_features or features).vectorize_features(features)
    return (vectors @ vectors.T).toarray()


def test_title_vectors_match_tf_idf_and_labels_have_equal_weight():
    products = shop.generate_shop(50, 200, 500, seed=3)[1]
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, binary=True, smooth_idf=False)
    title_vectors = normalize(np.sqrt(vectorizer.fit_transform(products.title).toarray()))
    title_cosines = title_vectors @ title_vectors.T
    is_same_category = products.category.to_numpy() == products.category.to_numpy()[:, None]
    features = pa.Table.from_pandas(products)
    title_features = features.drop_columns("category")
    assert compute_cosines(title_features) == pytest.approx(title_cosines, abs=1e-5)
    expected = (title_cosines + is_same_category) / 2
    assert compute_cosines(features) == pytest.approx(expected, abs=1e-5)


def test_similarity_decreases_with_numeric_distance_in_columns_and_titles():
    price_cosines = compute_cosines(build_features(price=np.geomspace(1, 1e6, 120)))
    assert price_cosines[50, 61] > price_cosines[50, 72] > price_cosines[50, 110] == 0
    year_cosines = compute_cosines(
        build_features(title=[f"({year})" for year in range(1940, 2000)] * 2)
    )
    assert year_cosines[30, 31] > year_cosines[30, 37] > year_cosines[30, 55] == 0


def test_imbalanced_binary_column_has_orthogonal_values():
    similarities = compute_cosines(build_features(flag=[1.0] * 3 + [0.0] * 97))
    assert (similarities[0, 1], similarities[0, 50]) == pytest.approx((1, 0))


def test_vectorize_features_accepts_missing_extra_and_retyped_columns():
    training_features = build_features(
        title=["red mug", "red cup", "blue mug", None],
        size=["12", "12", "8", "8"],
        price=[1.0, 1.0, None, np.inf],
    )
    vocabulary = Vocabulary.from_features(training_features)
    training_vectors = vocabulary.vectorize_features(training_features).toarray()
    new_features = build_features(
        price=["1", "ask"], size=[12.0, None], title=["RED Mug", "new"], extra=["a", "b"]
    )
    new_vectors = vocabulary.vectorize_features(new_features)
    assert new_vectors.dtype == np.float32
    assert new_vectors.toarray() == pytest.approx(
        np.stack([training_vectors[0], 0 * training_vectors[0]])
    )
    size_vectors = vocabulary.vectorize_features(build_features(size=["8"]))
    assert size_vectors.toarray()[0] == pytest.approx(training_vectors[3])
    assert vocabulary.vectorize_features(training_features.select(["item"])).nnz == 0


def test_titles_without_spaces_match_by_character_ngrams():
    similarities = compute_cosines(build_features(title=["红色茶杯", "蓝色茶杯", "帐篷", "大帐篷"]))
    assert similarities[0, 1] > 0.5 > similarities[0, 2]


@pytest.mark.parametrize(
    "features",
    [
        build_features(title=["red mug", "red cup"], genres=["A|B", "B"], price=[1.0, 2.0]),
        build_features(title=["alone", "apart"]),
        build_features(title=pa.array([None, None], pa.string()), price=pa.nulls(2, pa.float64())),
        build_features(title=pa.array([], pa.string())).cast(
            pa.schema({"item": "string", "title": "string"})
        ),
    ],
)
def test_vocabulary_round_trip_preserves_vectors(features):
    vocabulary = Vocabulary.from_features(features)
    np.savez(file := io.BytesIO(), **vocabulary.to_arrays())
    loaded_vocabulary = Vocabulary.from_arrays(
        np.load(io.BytesIO(file.getvalue()), allow_pickle=False)
    )
    vectors = loaded_vocabulary.vectorize_features(features)
    assert vectors.shape == (len(features), len(vocabulary.terms))
    assert np.array_equal(vectors.toarray(), vocabulary.vectorize_features(features).toarray())


def test_vocabulary_keeps_most_frequent_terms(monkeypatch):
    monkeypatch.setattr(item_features, "MAX_TERMS", 1)
    features = build_features(title=["mug", "mug", "cup", "mug", "cup"])
    vectors = Vocabulary.from_features(features).vectorize_features(features)
    assert vectors.toarray().T.tolist() == [[1, 1, 0, 1, 0]]


@pytest.mark.parametrize("text", ["हिंदी किताब", "தேநீர் கோப்பை", "น้ำแข็ง แก้วน้ำ", "crème brûlée"])
def test_tokenize_text_keeps_combining_marks_within_words(text):
    assert item_features.tokenize_text(unicodedata.normalize("NFD", text)) == text.split()


def test_english_terms_are_unigrams_and_bigrams():
    vocabulary = Vocabulary.from_features(build_features(title=["Bob's T-shirt™ x_2 ❤️"] * 2))
    expected = ["bob's", "t", "shirt", "x", "2", "bob's t", "t shirt", "shirt x", "x 2"]
    assert sorted(vocabulary.terms) == sorted(item_features.WORD_PREFIX + term for term in expected)


@pytest.mark.parametrize("column", ["title", "genre"])
def test_nfc_and_nfd_text_have_equal_vectors(column):
    texts = ["Comédie légère", "Comédie légère", "Épopée", "Épopée"]
    vocabulary = Vocabulary.from_features(build_features(**{column: texts}))
    decomposed = build_features(**{column: [unicodedata.normalize("NFD", text) for text in texts]})
    expected = vocabulary.vectorize_features(build_features(**{column: texts})).toarray()
    assert np.array_equal(vocabulary.vectorize_features(decomposed).toarray(), expected)


@pytest.mark.parametrize("column", ["title", "description"])
@pytest.mark.parametrize("language", LANGUAGES)
def test_new_item_is_most_similar_to_items_with_same_noun(language, column):
    products = generate_products(language, 240, modifier_count=4)
    features = build_features(**{column: products.title.tolist()})
    similarities = compute_cosines(features, training_features=features[:200])[200:, :200]
    nouns = products.noun.to_numpy()
    noun_means = np.stack(
        [similarities[:, nouns[:200] == noun].mean(1) for noun in np.unique(nouns)]
    )
    assert (np.unique(nouns)[noun_means.argmax(0)] == nouns[200:]).mean() >= 0.95


def test_repeated_categories_without_spaces_are_classified_as_labels():
    features = build_features(
        category=["厨房用品", "户外运动装备", "เครื่องใช้ในครัว", "சமையலறை பொருட்கள்"] * 9
    )
    assert item_features.classify_columns(features) == ([], ["category"], [])


def test_column_matching_ignores_case_and_prefers_exact_name():
    genres, prices = ["a", "a", "b", "b"], [1.0, 1.0, 9.0, 9.0]
    vocabulary = Vocabulary.from_features(
        features := build_features(genre=genres, unit_price=prices)
    )
    expected = vocabulary.vectorize_features(features).toarray()
    for columns in (
        {"Genre": genres, "Unit Price": prices},
        {"GENRE": genres[::-1], "genre": genres, "UnitPrice": prices},
    ):
        vectors = vocabulary.vectorize_features(build_features(**columns))
        assert np.array_equal(vectors.toarray(), expected)
