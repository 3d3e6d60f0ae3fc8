"""The sensor positions that the user gives with `--viewpoint`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dtmrecon.commands.steps.run import Run
from dtmrecon.core.arrays import Floats, Points
from dtmrecon.core.errors import OptionError
from dtmrecon.core.geometry import PointCloud


def get_configured_viewpoints(run: Run) -> Points:
    """Return `load.viewpoints` in the input's units, with shape (viewpoint_count, 3)."""
    return np.reshape(run.config.load.viewpoints or (), (-1, 3))


def resolve_input_viewpoints(input_count: int, run: Run) -> list[Floats | None]:
    """Return each input's configured viewpoint or None. A single viewpoint applies to all."""
    viewpoints = list(get_configured_viewpoints(run)) or [None]
    if len(viewpoints) not in (1, input_count):
        raise OptionError(
            f"--viewpoint is given {len(viewpoints)} times for {input_count} "
            f"input{'s' * (input_count > 1)}; give it once, or once for each input"
        )
    return viewpoints * (input_count // len(viewpoints))


def assign_viewpoints(cloud: PointCloud, viewpoints: Floats | None) -> PointCloud:
    """Set the `viewpoints` of `cloud`, given with shape (3,) or (point_count, 3), unless None."""
    if viewpoints is None:
        return cloud
    return replace(cloud, viewpoints=np.broadcast_to(viewpoints, (len(cloud), 3)))
