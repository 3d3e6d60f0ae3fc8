"""Optional dependencies, and the extras that install them."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from dtmrecon.core.errors import DtmreconError

# Top-level module: (library name, extra).
EXTRAS = {
    "distributed": ("Dask", "dask"),
    "matplotlib": ("Matplotlib", "plot"),
    "ot": ("POT", "transport"),
    "plotly": ("Plotly", "report"),
    "rasterio": ("rasterio", "geotiff"),
    "ripser": ("Ripser", "rips"),
    "sklearn": ("scikit-learn", "sklearn"),
}


def import_optional(module: str, purpose: str) -> Any:
    """Import `module`, or raise an error that names `purpose` and the install command."""
    library, extra = EXTRAS[module.partition(".")[0]]
    try:
        return import_module(module)
    except ImportError:
        raise DtmreconError(
            f'{purpose} needs {library}; run pip install ".[{extra}]" in your clone of dtmrecon'
        ) from None
