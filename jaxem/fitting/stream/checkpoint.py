"""The state of a streamed fit, kept in a file of plain arrays."""

import hashlib
import os
import re
import zipfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.data.arrays import Data
from jaxem.data.files import write_arrays
from jaxem.numerics.pytree import Tree


class Checkpoint:
    """A file that belongs to one fit: one model, start, algorithm and stream."""

    def __init__(self, path: Any, settings: Tree) -> None:
        self.path = Path(path)
        if self.path.is_dir() or not os.access(self.path.resolve().parent, os.W_OK):
            raise ValueError(f"checkpoint must be a file in a folder that exists and is writable, not {path}.")
        leaves, structure = jax.tree.flatten(settings)
        digest = hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", str(structure)).encode())  # addresses differ by process
        for leaf in leaves:
            digest.update(np.asarray(leaf).tobytes())
        self.settings, self.checksum = digest.hexdigest(), 0
        self.saved = self._read() if self.path.exists() else None

    def add(self, data: Data) -> None:
        """Count a block into a checksum of the stream, which does not depend on the order of the rows."""
        # Each column has its own factor and each row is scrambled, so moving cells between columns or rows shows.
        rows: Any = 0
        for seed, leaf in enumerate(jax.tree.leaves(data)):
            bits = leaf.view(f"u{leaf.itemsize}").reshape(len(leaf), -1).astype(np.uint64)
            rows = rows + bits @ np.random.default_rng(seed).integers(2**64, size=bits.shape[1], dtype=np.uint64)
        self.checksum += int(np.sum(rows * (rows >> np.uint64(32)), dtype=np.uint64))
        self.checksum %= 2**64

    def save(self, state: Tree) -> None:
        leaves = [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in jax.tree.leaves(state)]
        arrays = {str(index): leaf for index, leaf in enumerate(jax.device_get(leaves))}
        write_arrays(self.path, {"settings": self.settings, "checksum": np.uint64(self.checksum), **arrays})

    def restore(self, like: Tree) -> Tree:
        """The saved state, which has the structure of `like`. Call it after the whole stream has been added."""
        structure: Any = jax.tree.structure(like)
        if self.saved is None or len(self.saved) != structure.num_leaves + 2:
            raise ValueError(f"The checkpoint {self.path} is from another version of jaxem. Delete it to start anew.")
        if int(self.saved["checksum"]) != self.checksum:
            raise ValueError(f"The checkpoint {self.path} is of a fit to other data. Delete it to start anew.")
        saved = structure.unflatten([jnp.asarray(self.saved[str(index)]) for index in range(structure.num_leaves)])
        return jax.tree.map(lambda old, new: jax.random.wrap_key_data(new) if _is_key(old) else new, like, saved)

    def _read(self) -> dict[str, np.ndarray]:
        try:
            with self.path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                settings, saved = str(archive["settings"]), dict(archive)
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
            raise ValueError(f"{self.path} exists, but is not a whole checkpoint of fit_stream: {error}") from error
        if settings != self.settings:
            raise ValueError(
                f"The checkpoint {self.path} is of a fit with another model, start, key, algorithm or history. "
                "Delete it to start anew."
            )
        return saved


def _is_key(leaf: Any) -> bool:
    """An algorithm that draws keeps a key in its memory."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
