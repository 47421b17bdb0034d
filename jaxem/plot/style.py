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
