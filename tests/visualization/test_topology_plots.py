"""The layout of the Betti curves and the persistence diagram."""

import pytest
from support.solids import sample_unit_sphere

import dtmrecon
from dtmrecon.visualization.topology_plots import plot_topology


@pytest.mark.parametrize("scale", [1e-7, 1, 3e5])
def test_tick_labels_do_not_overlap(scale):
    figure = plot_topology(dtmrecon.topology(scale * sample_unit_sphere(600)))
    figure.draw_without_rendering()
    for axes in figure.axes:
        labels = [label for label in axes.get_xticklabels(which="both") if label.get_text()]
        boxes = [label.get_window_extent() for label in labels]
        assert len(boxes) >= 3 and all(box.count_overlaps(boxes) == 1 for box in boxes)
