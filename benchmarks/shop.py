"""Generate seeded retail data, with customer segments, repeat purchases and product trends."""

from pathlib import Path

import numpy as np
import pandas as pd

DEPARTMENTS = {
    "Baking": ["Cake Tin", "Rolling Pin", "Mixing Bowl", "Whisk", "Pastry Cutter", "Apron"],
    "Garden": ["Trowel", "Watering Can", "Plant Pot", "Seed Tray", "Bird Feeder", "Kneeler"],
    "Tea": ["Teapot", "Teacup", "Milk Jug", "Strainer", "Caddy", "Sugar Bowl"],
    "Camping": ["Tent", "Lantern", "Flask", "Sleeping Bag", "Stove", "Rucksack"],
    "Stationery": ["Notebook", "Fountain Pen", "Pencil Case", "Diary", "Envelopes", "Ink"],
    "Bath": ["Towel", "Soap Dish", "Robe", "Sponge", "Mirror", "Laundry Basket"],
    "Party": ["Bunting", "Balloons", "Napkins", "Paper Plates", "Candles", "Gift Wrap"],
    "Pets": ["Dog Lead", "Cat Bed", "Collar", "Chew Toy", "Food Bowl", "Brush"],
    "Cycling": ["Helmet", "Bell", "Pannier", "Pump", "Saddle", "Lock"],
    "Knitting": ["Yarn", "Needles", "Pattern Book", "Buttons", "Crochet Hook", "Work Bag"],
    "Nursery": ["Rattle", "Blanket", "Bib", "Night Light", "Teddy", "Mobile"],
    "Painting": ["Easel", "Palette", "Canvas", "Sketchbook", "Pastels", "Watercolours"],
}
COLOURS = ["Red", "Blue", "Sage", "Ivory", "Slate", "Ochre", "Plum", "Coral", "Navy", "Mint", "Tan"]
STEMS = ["Ash", "Bel", "Cran", "Dun", "Elm", "Fen", "Glen", "Hol", "Kings", "Lang", "Mar", "Nor"]
STEMS += ["Oak", "Pen", "Rose", "Stan", "Thorn"]
ENDINGS = ["ford", "by", "wick", "ton", "dale", "mere", "field", "bury", "worth", "stead", "ley"]
COLLECTIONS_PER_SEGMENT = 4  # a collection is a group of products that are bought together
START_TIME = 1_767_225_600  # 1 January 2026
DAY_COUNT = 90
SECONDS_PER_DAY = 86_400
MEAN_ORDER_SIZE = 4


def generate_shop(
    customer_count: int,
    product_count: int,
    event_count: int,
    segment_count: int = 12,
    seed: int = 0,
    mixed_share: float = 0,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the purchases (user, item, rating, time) and the products (item, title, category).

    Ids are strings, `rating` is a quantity of at least 1, and `time` is in ascending epoch seconds.
    Each segment has one category, and `mixed_share` of the orders come from the customer's
    secondary segment. The last 2% of the products have no purchases.
    """
    rng = np.random.default_rng(seed)
    products, product_collections = _build_products(product_count, segment_count)
    activity = rng.lognormal(0, 0.6, customer_count)
    order_count = max(event_count // MEAN_ORDER_SIZE, 1)
    orders = rng.integers(order_count, size=event_count)
    users = rng.choice(customer_count, order_count, p=activity / activity.sum())[orders]
    times = rng.integers(DAY_COUNT * SECONDS_PER_DAY, size=order_count)[orders]

    # An event's product is sampled from its order's collection, its segment, or all products.
    segment_shifts = (orders < mixed_share * order_count) * (1 + users // segment_count % 3 // 2)
    segment_starts = (users + segment_shifts) % segment_count * COLLECTIONS_PER_SEGMENT
    segment_ends = segment_starts + COLLECTIONS_PER_SEGMENT - 1
    collections = segment_starts + rng.integers(COLLECTIONS_PER_SEGMENT, size=order_count)[orders]
    max_collection = segment_count * COLLECTIONS_PER_SEGMENT - 1
    scopes = rng.choice(3, event_count, p=[0.35, 0.55, 0.1])
    items = _sample_products(
        rng,
        _generate_daily_popularity(rng, product_count),
        product_collections,
        days=times // SECONDS_PER_DAY,
        first_collections=np.choose(scopes, [collections, segment_starts, 0]),
        last_collections=np.choose(scopes, [collections, segment_ends, max_collection]),
    )

    events = pd.DataFrame({"user": users, "item": items, "time": times + START_TIME})
    events = events.sort_values("time", kind="stable", ignore_index=True)
    earlier_items = events.groupby("user").item.shift(MEAN_ORDER_SIZE + 2)
    is_repeat = earlier_items.notna() & (rng.random(event_count) < 0.15)
    item_indices = earlier_items.where(is_repeat, events["item"]).astype(int)
    purchases = pd.DataFrame(
        {
            "user": "C" + (events.user + 10_001).astype(str),
            "item": products["item"].to_numpy()[item_indices],
            "rating": rng.geometric(0.6, event_count).astype(float),
            "time": events.time,
        }
    )
    return purchases, products


def _build_products(product_count: int, segment_count: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the product table and each product's collection index, which is grouped by segment."""
    departments, rows, collections = list(DEPARTMENTS), [], []
    for product_index in range(product_count):
        position, segment = divmod(product_index, segment_count)
        cycle, department_index = divmod(segment, len(departments))
        department = departments[department_index]
        collection = segment * COLLECTIONS_PER_SEGMENT + position % COLLECTIONS_PER_SEGMENT
        product_types = DEPARTMENTS[department]
        title_words = (
            STEMS[collection % len(STEMS)] + ENDINGS[collection % len(ENDINGS)],
            COLOURS[(position + 3 * segment) % len(COLOURS)],
            product_types[(position // COLLECTIONS_PER_SEGMENT + collection) % len(product_types)],
        )
        category = department + (f" {cycle + 1}" if cycle else "")
        rows.append((f"P{product_index + 1001}", " ".join(title_words), category))
        collections.append(collection)
    return pd.DataFrame(rows, columns=["item", "title", "category"]), np.array(collections)


def _generate_daily_popularity(rng: np.random.Generator, product_count: int) -> np.ndarray:
    """Return (DAY_COUNT, product_count) sampling weights, which are 0 before a product's release.

    Each weight is a log-normal base popularity times a Gaussian trend around a random peak day.
    """
    days = np.arange(DAY_COUNT)[:, None]
    released_count = product_count - product_count // 50
    release_days = np.maximum((np.arange(product_count) / released_count - 0.8) * 5 * DAY_COUNT, 0)
    peak_days = rng.uniform(release_days, release_days + DAY_COUNT)
    trend = 1 + 4 * np.exp(-(((days - peak_days) / 10) ** 2))
    return rng.lognormal(0, 0.8, product_count) * trend * (days >= np.floor(release_days + 1e-9))


def _sample_products(
    rng: np.random.Generator,
    daily_popularity: np.ndarray,
    product_collections: np.ndarray,
    days: np.ndarray,
    first_collections: np.ndarray,
    last_collections: np.ndarray,
) -> np.ndarray:
    """Sample one product index per event by inverse transform sampling.

    Event i uses the weights `daily_popularity[days[i]]`, restricted to the collections from
    `first_collections[i]` to `last_collections[i]` inclusive.
    """
    order = np.argsort(product_collections, kind="stable")
    sorted_collections, day_offsets = product_collections[order], days * len(order)
    cdf = np.concatenate([[0], np.cumsum(daily_popularity[:, order])])
    lower_bounds = cdf[day_offsets + np.searchsorted(sorted_collections, first_collections)]
    upper_bounds = cdf[day_offsets + np.searchsorted(sorted_collections, last_collections, "right")]
    return order[(np.searchsorted(cdf, rng.uniform(lower_bounds, upper_bounds)) - 1) % len(order)]


def export_daily_files(events: pd.DataFrame, directory: Path, seed: int = 0) -> None:
    """Write one CSV file per day, adding 5% anonymous purchases and 2% returns 3 days later."""
    rng = np.random.default_rng(seed)
    anonymous = events.sample(frac=0.05, random_state=rng).assign(user=None)
    returned = events.sample(frac=0.02, random_state=rng)
    returns = returned.assign(rating=-returned.rating, time=returned.time + 3 * SECONDS_PER_DAY)
    all_events = pd.concat([events, anonymous, returns[returns.time <= events.time.max()]])
    all_events = all_events.sort_values("time", kind="stable")
    export = pd.DataFrame(
        {
            "customer_id": all_events.user,
            "product_id": all_events["item"],
            "quantity": all_events.rating.astype(int),
            "timestamp": pd.to_datetime(all_events.time, unit="s"),
        }
    )
    directory.mkdir(parents=True, exist_ok=True)
    for day, rows in export.groupby(export.timestamp.dt.date.to_numpy()):
        rows.to_csv(directory / f"{day}.csv", index=False)
