"""The report's charts, as PNG data URIs. They contain no text from the input data."""

import base64
import colorsys
import io
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from sklearn.manifold import TSNE

from sparkrec.dataset.event_summary import HISTOGRAM_BIN_EDGES
from sparkrec.linalg.sparse import Array

PRIMARY_COLOUR = "#35618f"


def get_community_colour(community_number: int) -> str:
    """Return a hex colour that depends only on `community_number`, so is stable across versions.

    Consecutive numbers are a golden angle apart in hue, and cycle through three lightness values.
    """
    hue, lightness = community_number * 0.381966 % 1, (0.42, 0.58, 0.32)[community_number % 3]
    return to_hex(colorsys.hls_to_rgb(hue, lightness, 0.68))


def _create_axes(x_label: str, y_label: str, size: tuple[float, float] = (3.7, 2.5)) -> Axes:
    axes = Figure(figsize=size, layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.set_xlabel(x_label, fontsize=9)
    axes.set_ylabel(y_label, fontsize=9)
    return axes


def _encode_data_uri(axes: Axes) -> str:
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(png := io.BytesIO(), format="png", dpi=160, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def plot_rating_counts(counts: Array, min_rating: float, max_rating: float) -> str:
    """Plot `counts`, whose bins are evenly spaced from `min_rating` to `max_rating`."""
    axes = _create_axes("rating", "ratings")
    bin_width = ((max_rating - min_rating) or 1) / (len(counts) - 1)
    min_bin_gap = np.diff(np.flatnonzero(counts)).min(initial=5)
    bin_centres = min_rating + bin_width * np.arange(len(counts))
    axes.bar(bin_centres, counts, 0.8 * bin_width * min_bin_gap, color=PRIMARY_COLOUR)
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return _encode_data_uri(axes)


def plot_log_histogram(counts: Array, x_label: str, y_label: str) -> str:
    """Plot `counts` over the power-of-two HISTOGRAM_BIN_EDGES, labelling bars by lower edge."""
    axes, nonempty_bins = _create_axes(f"{x_label}, from", y_label), np.flatnonzero(counts)
    bins = np.arange(nonempty_bins[0], nonempty_bins[-1] + 1)
    axes.bar(bins, counts[bins], color=PRIMARY_COLOUR)
    ticks = bins[:: 1 + len(bins) // 8]
    axes.set_xticks(ticks, [f"{edge:,}" for edge in HISTOGRAM_BIN_EDGES[ticks]])
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return _encode_data_uri(axes)


def plot_user_embedding(points: Array, labels: Array) -> str:
    """Plot `points` (users, dimensions) in 2D by t-SNE, coloured by the community in `labels`.

    With at most 30 distinct points or 2 dimensions, plot the first two coordinates instead.
    """
    positions = np.pad(points, ((0, 0), (0, 1)))[:, :2]
    if len(np.unique(points, axis=0)) > 30 and points.shape[1] > 2:
        tsne = TSNE(perplexity=min(30, len(points) / 4), max_iter=400, random_state=0)
        positions = tsne.fit_transform(points)
    positions = (positions - positions.min(axis=0)) / np.maximum(np.ptp(positions, axis=0), 1e-12)
    axes = _create_axes("", "", (6.4, 5.2))
    axes.set_axis_off()
    colours = [get_community_colour(label) for label in labels]
    axes.scatter(positions[:, 0], positions[:, 1], s=11, c=colours, alpha=0.8, linewidths=0)
    for label, (x, y) in _select_label_positions(positions, labels):
        edge_colour = get_community_colour(label)
        box = {"boxstyle": "round,pad=0.2", "fc": "white", "ec": edge_colour, "lw": 1.2}
        axes.text(x, y, str(label), fontsize=8, ha="center", va="center", bbox=box)
    return _encode_data_uri(axes)


def _select_label_positions(positions: Array, labels: Array) -> Iterator[tuple[int, Array]]:
    """Yield each label with its point of highest local density that overlaps no earlier label.

    `positions` is (users, 2) in the unit square. A label with no such point is skipped.
    """
    label_positions = np.full((1, 2), np.inf)
    for label in np.unique(labels):
        members = positions[labels == label]
        densities = (np.linalg.norm(members[:, None] - members, axis=2) < 0.06).sum(axis=1)
        is_free = np.abs(members[:, None] - label_positions).max(axis=2).min(axis=1) > 0.055
        if is_free.any():
            label_positions = np.vstack([label_positions, members[np.argmax(densities * is_free)]])
            yield int(label), label_positions[-1]


def plot_overlap(overlap: Array, community_numbers: list[int]) -> str:
    """Plot the (communities, communities) matrix `overlap` as a heat map with a zero diagonal."""
    axes, community_count = _create_axes("community", "community", (5.2, 4.6)), len(overlap)
    off_diagonal = np.where(np.eye(community_count), 0, overlap)
    # The lower bound on vmax keeps negligible overlaps from saturating the colour map.
    image = axes.imshow(off_diagonal, "Blues", vmin=0, vmax=max(off_diagonal.max(), 0.2))
    ticks = range(0, community_count, 1 + community_count // 21)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ticks, [str(community_numbers[tick]) for tick in ticks])
    axes.figure.colorbar(image, shrink=0.75).ax.tick_params(labelsize=8)
    return _encode_data_uri(axes)


def plot_convergence(
    values: Sequence[float], x_label: str, y_label: str, first_iteration: int = 1
) -> str:
    axes, iterations = _create_axes(x_label, y_label), np.arange(len(values)) + first_iteration
    axes.plot(iterations, values, "o-", color=PRIMARY_COLOUR, markersize=4)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _encode_data_uri(axes)


def plot_stage_times(seconds_by_stage: dict[str, float]) -> str:
    axes = _create_axes("seconds", "")
    stages, seconds = list(seconds_by_stage), list(seconds_by_stage.values())
    axes.barh(stages[::-1], seconds[::-1], color=PRIMARY_COLOUR)
    return _encode_data_uri(axes)
