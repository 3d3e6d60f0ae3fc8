"""Distance metrics between a mesh or a cloud and a reference mesh or cloud.

Let e be the distances from samples of the mesh to the reference, r those from samples of the
reference to the mesh, and τ a threshold. Then

    chamfer = (mean e + mean r) / 2,    hausdorff = max(max e, max r)
    precision P = mean [e ≤ τ],    recall R = mean [r ≤ τ],    f_score = 2 P R / (P + R)

References
----------
Knapitsch, Park, Zhou and Koltun, "Tanks and Temples: Benchmarking Large-Scale Scene
Reconstruction", 2017, for the F-score.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from dtmrecon.analysis.comparison.deviation import (
    DeviationStatistics,
    compute_percentiles,
    compute_signed_distances,
    summarize_deviations,
)
from dtmrecon.analysis.comparison.volumes import CutFillVolumes, compute_cut_and_fill
from dtmrecon.core.arrays import Floats, Indices, Points, normalize_rows
from dtmrecon.core.geometry import Mesh, PointCloud
from dtmrecon.mesh.queries.distance import find_closest_faces
from dtmrecon.mesh.sampling import compute_area_vectors, sample_by_area
from dtmrecon.mesh.statistics import MeshStatistics, compute_mesh_statistics
from dtmrecon.runtime.parallel import get_worker_count

# The default τ, as a fraction of the diagonal of the reference's bounding box.
DEFAULT_THRESHOLD_FRACTION = 0.005


@dataclass(frozen=True)
class SurfaceComparison:
    """Metrics between a mesh and a reference. Distances are not squared, and in the input's unit.

    Attributes
    ----------
    chamfer : float
        The mean of `to_reference` and `from_reference`.
    to_reference, from_reference : float
        The mean distance from the mesh to the reference, and from the reference to the mesh.
    hausdorff : float
        The largest distance from any sample or vertex, in either direction.
    f_score : float
        The harmonic mean of `precision` and `recall`.
    precision : float
        The fraction of the mesh within `threshold` of the reference.
    recall : float
        The fraction of the reference within `threshold` of the mesh.
    threshold : float
        The distance threshold of the F-score.
    normal_consistency : float or None
        The mean absolute cosine between corresponding normals; None if a cloud has no normals.
    diagonal : float
        The diagonal of the reference's bounding box.
    same_topology : bool or None
        Whether the meshes agree in their numbers of components, closed components and boundary
        loops, their Euler characteristic and their manifoldness; None if an input is a cloud.
    mesh, reference : MeshStatistics or None
        The statistics of each input; None for a cloud.
    rms : float
        The root mean square of the deviations.
    percentiles : dict of str to float
        Percentiles of the absolute deviations, with the keys "50", "90", "95" and "99".
    deviation : DeviationStatistics
        Statistics of the deviations, which are signed if they are measured to a mesh.
    volumes : CutFillVolumes or None
        The change from the reference to the mesh; None unless both are height field meshes.
    """

    chamfer: float
    to_reference: float
    from_reference: float
    hausdorff: float
    f_score: float
    precision: float
    recall: float
    threshold: float
    normal_consistency: float | None
    diagonal: float
    same_topology: bool | None
    mesh: MeshStatistics | None
    reference: MeshStatistics | None
    rms: float
    percentiles: dict[str, float] = field(hash=False)
    deviation: DeviationStatistics
    volumes: CutFillVolumes | None


@dataclass(frozen=True, eq=False)
class PointDeviations:
    """The deviation of each point of `cloud` from `target`."""

    cloud: PointCloud
    values: Floats  # shape (point_count,); signed if `target` is a mesh
    target: Mesh | PointCloud


@dataclass(frozen=True)
class _DirectedDistances:
    """The distances from the samples of a source to a target."""

    samples: PointCloud
    distances: Floats
    closest_indices: Indices  # the target's closest face or point, per sample
    max_distance: float  # over the samples and the source's vertices
    normal_consistency: float | None


def compare_surfaces(
    mesh: Mesh | PointCloud,
    reference: Mesh | PointCloud,
    *,
    sample_count: int,
    seed: int,
    threshold: float | None,
) -> tuple[SurfaceComparison, PointDeviations]:
    """Measure the distances between `mesh` and `reference`, in both directions.

    Parameters
    ----------
    sample_count : the number of random samples on each mesh; a cloud contributes all its points
    seed : the seed of those samples
    threshold : τ; by default DEFAULT_THRESHOLD_FRACTION of the reference's diagonal

    Returns
    -------
    comparison : the metrics
    deviations : from the cloud to the mesh if the inputs are one of each, and otherwise from `mesh`
        to `reference`
    """
    forward = _measure_directed_distances(mesh, reference, sample_count, seed)
    backward = _measure_directed_distances(reference, mesh, sample_count, seed)
    use_backward = isinstance(mesh, Mesh) and isinstance(reference, PointCloud)
    deviations = (
        _compute_deviations(backward, mesh)
        if use_backward
        else _compute_deviations(forward, reference)
    )
    reference_points = (
        _get_referenced_vertices(reference) if isinstance(reference, Mesh) else reference.points
    )
    diagonal = float(np.linalg.norm(np.ptp(reference_points, axis=0)))
    threshold = threshold or DEFAULT_THRESHOLD_FRACTION * diagonal
    precision, recall = (
        float((directed.distances <= threshold).mean()) for directed in (forward, backward)
    )
    to_reference, from_reference = float(forward.distances.mean()), float(backward.distances.mean())
    consistencies = [
        directed.normal_consistency
        for directed in (forward, backward)
        if directed.normal_consistency is not None
    ]
    mesh_statistics, reference_statistics = (
        compute_mesh_statistics(geometry) if isinstance(geometry, Mesh) else None
        for geometry in (mesh, reference)
    )
    values, signed = deviations.values, isinstance(deviations.target, Mesh)
    volumes = None
    if isinstance(mesh, Mesh) and isinstance(reference, Mesh):
        volumes = compute_cut_and_fill(before=reference, after=mesh)
    comparison = SurfaceComparison(
        chamfer=(to_reference + from_reference) / 2,
        to_reference=to_reference,
        from_reference=from_reference,
        hausdorff=max(forward.max_distance, backward.max_distance),
        f_score=2 * precision * recall / (precision + recall) if precision + recall else 0.0,
        precision=precision,
        recall=recall,
        threshold=threshold,
        normal_consistency=float(np.mean(consistencies)) if consistencies else None,
        diagonal=diagonal,
        same_topology=(
            _get_invariants(mesh_statistics) == _get_invariants(reference_statistics)
            if mesh_statistics and reference_statistics
            else None
        ),
        mesh=mesh_statistics,
        reference=reference_statistics,
        rms=float(np.sqrt(np.mean(values**2))),
        percentiles=compute_percentiles(np.abs(values)),
        deviation=summarize_deviations(
            values, input_name="reference" if use_backward else "mesh", signed=signed
        ),
        volumes=volumes,
    )
    return comparison, deviations


def _compute_deviations(directed: _DirectedDistances, target: Mesh | PointCloud) -> PointDeviations:
    values = directed.distances
    if isinstance(target, Mesh):
        values = compute_signed_distances(
            target, directed.samples.points, values, directed.closest_indices
        )
    return PointDeviations(directed.samples, values, target)


def _measure_directed_distances(
    source: Mesh | PointCloud, target: Mesh | PointCloud, sample_count: int, seed: int
) -> _DirectedDistances:
    if isinstance(source, Mesh):
        samples = sample_by_area(source, sample_count, seed=seed)
        # Random samples miss the tips of spikes, where the largest distance tends to be.
        queries = np.concatenate([samples.points, _get_referenced_vertices(source)])
    else:
        samples, queries = source, source.points
    normals: Points | None
    if isinstance(target, Mesh):
        distances, indices = find_closest_faces(target, queries)
        normals = compute_area_vectors(Mesh(target.vertices, target.faces[indices[: len(samples)]]))
    else:
        distances, indices = _find_closest_points(target.points, queries)
        normals = None if target.normals is None else target.normals[indices[: len(samples)]]
    consistency = _compute_normal_consistency(samples.normals, normals)
    sample_slice = slice(len(samples))
    return _DirectedDistances(
        samples, distances[sample_slice], indices[sample_slice], float(distances.max()), consistency
    )


def _find_closest_points(points: Points, queries: Points) -> tuple[Floats, Indices]:
    from scipy.spatial import KDTree

    return KDTree(points, balanced_tree=False).query(queries, workers=get_worker_count())


def _compute_normal_consistency(a: Points | None, b: Points | None) -> float | None:
    """Compute the mean absolute cosine between corresponding rows, ignoring zero normals."""
    if a is None or b is None:
        return None
    is_valid = a.any(axis=1) & b.any(axis=1)
    cosines = np.einsum("ij,ij->i", normalize_rows(a[is_valid]), normalize_rows(b[is_valid]))
    return float(np.abs(cosines).mean()) if is_valid.any() else None


def _get_referenced_vertices(mesh: Mesh) -> Points:
    return mesh.vertices[np.flatnonzero(np.bincount(mesh.faces.ravel()))]


def _get_invariants(statistics: MeshStatistics) -> tuple[object, ...]:
    """Return the topological invariants that `same_topology` compares."""
    return (
        statistics.parts,
        statistics.closed_parts,
        statistics.euler,
        statistics.boundary_loops,
        statistics.manifold,
    )
