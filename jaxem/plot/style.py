"""What the pictures share."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties under which a user's names are drawn as they are, dollar signs included."""


def axes_or_new(ax: Axes | None, **options: Any) -> Axes:
    return plt.subplots(layout="constrained", **options)[1] if ax is None else ax


def colours(k: int) -> np.ndarray:
    """(k, 4) a colour for each component: the style's own cycle while it lasts."""
    cycle = plt.rcParams["axes.prop_cycle"].by_key().get("color", [])
    return to_rgba_array(cycle[:k]) if k <= len(cycle) else plt.colormaps["turbo"](np.linspace(0, 1, k))


def legend(ax: Axes, artists: list[Any], **options: Any) -> None:
    """A legend of these artists, with their labels as they are."""
    for text in ax.legend(artists, [artist.get_label() for artist in artists], **options).get_texts():
        text.set(**LITERAL)
