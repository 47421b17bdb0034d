"""A MkDocs hook that adds two pages to the site: the README as its home, and the docstrings of all public names."""

import dataclasses
import inspect
import re
from pathlib import Path

from mkdocs.structure.files import File

import jaxem

MODULES = (jaxem, jaxem.priors, jaxem.plot, jaxem.sklearn)
PROTOCOLS = (jaxem.Family, jaxem.Model, jaxem.Algorithm)


def on_files(files, config):
    files.append(File.generated(config, "index.md", content=home()))
    files.append(File.generated(config, "docstrings.md", content=docstrings()))
    return files


def home():
    """The README. Links to files that are not part of the site become plain text."""
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    return re.sub(r"\[([^\]]+)\]\((?!docs/|https?:|#)[^)]+\)", r"\1", readme).replace("](docs/", "](")


def docstrings():
    parts = ["# Docstrings"]
    for module in MODULES:
        parts.append(f"## {module.__name__}")
        parts += [entry(module, name) for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
    return "\n\n".join(parts)


def entry(module, name):
    """A heading, the signature and the docstring. mkdocstrings cannot see the `__init__` that a pytree class gets."""
    thing = getattr(module, name)
    parts = [f"### `{name}`"]
    if inspect.isfunction(inspect.unwrap(thing)) or dataclasses.is_dataclass(thing):
        arguments = [p.replace(annotation=p.empty) for p in inspect.signature(thing).parameters.values()]
        signature = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(arguments)))
        parts.append(f"```python\n{name}{signature}\n```")
    options = {"heading_level": 3}
    if name.endswith("Gate") or (inspect.isclass(thing) and issubclass(thing, PROTOCOLS) and thing not in PROTOCOLS):
        # Methods that implement a protocol are documented once, under the protocol.
        options["members"] = ["params", "per_row"] if issubclass(thing, jaxem.Model) else []
    return "\n\n".join([*parts, f"::: {module.__name__}.{name}\n    options: {options}"])
