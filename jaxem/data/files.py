"""Writing a file whole or not at all."""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Write an .npz file. Afterwards `path` holds either the whole new file or whatever it held before."""
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist.")
    try:
        with draft.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, draft)  # a private file stays private
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
