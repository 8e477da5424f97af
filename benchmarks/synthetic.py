"""Generate seeded ratings from a latent factor model with genres and long-tailed activity."""

import numpy as np
import pandas as pd

GENRES = ["Western", "Noir", "Romance", "Space", "Comedy", "Horror"]
GENRES += ["Heist", "Musical", "Samurai", "Nature", "Courtroom", "Fairytale"]
TITLE_ADJECTIVES = ["Silent", "Golden", "Last", "Hidden", "Crimson"]
TITLE_ADJECTIVES += ["Distant", "Broken", "Wild", "Frozen"]
TITLE_NOUNS = ["Harbour", "Orchard", "Signal", "Crown", "River"]
TITLE_NOUNS += ["Lantern", "Summit", "Letter", "Tide"]
FACTOR_COUNT = 12


def get_genres(item_indices: np.ndarray) -> np.ndarray:
    return item_indices % len(GENRES)


def generate_ratings(
    user_count: int, item_count: int, rating_count: int, seed: int = 0
) -> pd.DataFrame:
    """Return `rating_count` distinct pairs with `rating` (1 to 5) and `time`. Ids start at 1."""
    rng = np.random.default_rng(seed)
    preferred_genres = rng.integers(len(GENRES), size=(user_count, 3))
    pairs = _sample_pairs(rng, preferred_genres, item_count, rating_count)
    return _sample_ratings(rng, rng, preferred_genres, item_count, *pairs)


def generate_part(
    part_index: int, user_count: int, item_count: int, rating_count: int
) -> pd.DataFrame:
    """Return one part of a large input, without `time`. Parts share their items, but no users.

    Every second user rates the last item, which makes that item a hot key.
    """
    rng = np.random.default_rng([1, part_index])
    preferred_genres = rng.integers(len(GENRES), size=(user_count, 3))
    hot_item, hot_item_users = item_count - 1, np.arange(0, user_count, 2)
    pair_count = rating_count - len(hot_item_users)
    users, items = _sample_pairs(rng, preferred_genres, item_count - 1, pair_count)
    users = np.append(users, hot_item_users)
    items = np.append(items, np.full(len(hot_item_users), hot_item))
    item_rng = np.random.default_rng(0)
    rows = _sample_ratings(rng, item_rng, preferred_genres, item_count, users, items)
    return rows.assign(user=rows.user + part_index * user_count).drop(columns="time")


def _sample_ratings(
    rng: np.random.Generator,
    item_rng: np.random.Generator,
    preferred_genres: np.ndarray,
    item_count: int,
    users: np.ndarray,
    items: np.ndarray,
) -> pd.DataFrame:
    """Sample 3.3 + user bias + item bias + 0.17 * (user factors . item factors) + noise per pair.

    Ratings are rounded and clipped to 1..5. `item_rng` generates the genre and item parameters.
    """
    user_count, rating_count = len(preferred_genres), len(users)
    genre_factors = item_rng.normal(size=(len(GENRES), FACTOR_COUNT))
    user_factors = genre_factors[preferred_genres].mean(axis=1)
    user_factors += 0.7 * rng.normal(size=(user_count, FACTOR_COUNT))
    item_factors = 0.6 * genre_factors[get_genres(np.arange(item_count))]
    item_factors += 0.7 * item_rng.normal(size=(item_count, FACTOR_COUNT))
    user_biases, item_biases = rng.normal(0, 0.4, user_count), item_rng.normal(0, 0.45, item_count)
    ratings = 3.3 + user_biases[users] + item_biases[items]
    for factor in range(FACTOR_COUNT):
        ratings += 0.17 * user_factors[:, factor][users] * item_factors[:, factor][items]
    ratings += rng.normal(0, 0.65, rating_count)
    return pd.DataFrame(
        {
            "user": (users + 1).astype(np.int32),
            "item": (items + 1).astype(np.int32),
            "rating": np.clip(np.round(ratings), 1, 5),
            "time": rng.integers(1_600_000_000, 1_700_000_000, rating_count),
        }
    )


def _sample_pairs(
    rng: np.random.Generator, preferred_genres: np.ndarray, item_count: int, pair_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sample distinct (user, item) indices, with log-normal activity and power-law popularity."""
    user_count = len(preferred_genres)
    activity = rng.lognormal(0, 1, user_count) + 0.2
    popularity = (np.arange(item_count) + 0.004 * item_count) ** -0.9
    pair_keys = np.zeros(0, np.int64)
    while len(pair_keys) < pair_count:
        batch_size = int(1.3 * (pair_count - len(pair_keys))) + 100
        counts_by_user = rng.multinomial(batch_size, activity / activity.sum())
        users = np.repeat(np.arange(user_count), counts_by_user)
        items = rng.choice(item_count, batch_size, p=popularity / popularity.sum())
        # Replace 65% of the items by a nearby index in one of the user's preferred genres.
        genres = preferred_genres[users, rng.choice(3, batch_size, p=[0.6, 0.25, 0.15])]
        genre_items = items - get_genres(items) + genres
        is_replaced = (rng.random(batch_size) < 0.65) & (genre_items < item_count)
        items = np.where(is_replaced, genre_items, items)
        pair_keys = pd.unique(np.concatenate([pair_keys, users * item_count + items]))
    users, items = np.divmod(rng.permutation(pair_keys)[:pair_count], item_count)
    return users, items


def generate_titles(item_count: int) -> pd.DataFrame:
    item_indices, titles = np.arange(item_count), []
    for item_index, genre in zip(item_indices, get_genres(item_indices), strict=True):
        word_index = item_index // len(GENRES) * 13 + genre * 29
        noun_index, adjective_index = divmod(word_index, len(TITLE_ADJECTIVES))
        noun = TITLE_NOUNS[noun_index % len(TITLE_NOUNS)]
        titles.append(f"The {TITLE_ADJECTIVES[adjective_index]} {noun} ({GENRES[genre]})")
    return pd.DataFrame({"item": item_indices + 1, "title": titles})
