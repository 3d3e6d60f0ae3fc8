"""The coordinate reference system and the point classes that a LAS file declares."""

import struct

import laspy
import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose
from pyproj import CRS
from support.solids import UTM_OFFSET, sample_unit_sphere

import dtmrecon
from dtmrecon import InputError, Run
from dtmrecon.core import crs

FOOT, RADIUS = 0.3048, 10
SPHERE_POINTS = RADIUS * sample_unit_sphere(2000)
HEIGHTS_IN_FEET = CRS("EPSG:26910+8228")
# GeoTIFF key IDs, and the codes of units.
MODEL, GEODETIC, PROJECTED, METHOD, HORIZONTAL_UNIT, VERTICAL, HEIGHT_UNIT = (
    1024, 2048, 3072, 3075, 3076, 4096, 4099,
)  # fmt: skip
METER, FEET, CUSTOM = 9001, 9002, 32767


@pytest.fixture
def write_las(tmp_path):
    """A function that writes points with laspy, with a CRS as WKT or as a dict of GeoTIFF keys."""

    def write(points, system=None, name="a.las", *, scale=1e-3, **dimensions):
        header = laspy.LasHeader(point_format=6, version="1.4")
        if isinstance(system, dict):
            header = laspy.LasHeader(point_format=1, version="1.2")
            keys = [n for key, value in system.items() for n in (key, 0, 1, value)]
            data = struct.pack(f"<{4 + len(keys)}H", 1, 1, 0, len(system), *keys)
            header.vlrs.append(laspy.VLR("LASF_Projection", 34735, "", data))
        elif system is not None:
            header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(CRS(system).to_wkt()))
        header.scales, header.offsets = [scale] * 3, points[0].round()
        file = laspy.LasData(header)
        file.x, file.y, file.z = points.T
        for dimension, values in dimensions.items():
            file[dimension] = values
        file.write(tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def mixed_unit_path(write_las):
    """A LAS file of a sphere, with x and y in meters and z in feet."""
    return write_las((SPHERE_POINTS + UTM_OFFSET) / [1, 1, FOOT], HEIGHTS_IN_FEET)


def compute_radii(vertices):
    return np.linalg.norm(vertices * [1, 1, FOOT] - UTM_OFFSET, axis=1)


@pytest.mark.parametrize(
    ("keys", "meters_per_unit"),
    [
        ({MODEL: 1, PROJECTED: 26910}, [1, 1, 1]),
        ({MODEL: 1, PROJECTED: 2992}, [FOOT] * 3),
        ({MODEL: 1, PROJECTED: 26910, HEIGHT_UNIT: FEET}, [1, 1, FOOT]),
        ({MODEL: 1, PROJECTED: 26910, VERTICAL: 5703, HEIGHT_UNIT: FEET}, [1, 1, FOOT]),
        ({MODEL: 1, PROJECTED: 2992, VERTICAL: 5703}, [FOOT, FOOT, 1]),
        ({MODEL: 1, PROJECTED: 26910, HORIZONTAL_UNIT: FEET}, [FOOT] * 3),
        (
            {MODEL: 1, PROJECTED: CUSTOM, METHOD: 8, HORIZONTAL_UNIT: FEET, HEIGHT_UNIT: METER},
            [FOOT, FOOT, 1],
        ),
    ],
)
def test_geotiff_key_units_survive_format_conversion(write_las, tmp_path, keys, meters_per_unit):
    path = write_las(SPHERE_POINTS, keys)
    for name in ("b.ply", "c.las", None):
        assert_allclose(crs.get_meters_per_unit(dtmrecon.read_points(path).crs), meters_per_unit)
        if name:
            dtmrecon.convert(path, path := tmp_path / name)


@pytest.mark.parametrize("tile_points", [None, 1000])
def test_inputs_in_different_zones_are_rejected_by_name(write_las, tile_points):
    paths = [
        write_las(SPHERE_POINTS + UTM_OFFSET, f"EPSG:326{zone}", f"{zone}.las") for zone in (32, 33)
    ]
    with pytest.raises(InputError, match=r"32\.las is in .* zone 32N .*33\.las in .* zone 33N"):
        dtmrecon.reconstruct(paths, tile_points=tile_points)


@pytest.mark.parametrize(
    "command", [dtmrecon.compare, dtmrecon.stability, lambda a, b: dtmrecon.field_at(a, at=b)]
)
def test_two_input_commands_reject_different_crs(write_las, tmp_path, command):
    dtmrecon.reconstruct(
        write_las(SPHERE_POINTS, "EPSG:32632"), tmp_path / "a.ply", surface="offset"
    )
    with pytest.raises(InputError, match="reproject them"):
        command(tmp_path / "a.ply", write_las(SPHERE_POINTS, "EPSG:32633"))


def test_equivalent_or_missing_crs_are_merged(write_las):
    systems = ("EPSG:26910+5703", {MODEL: 1, PROJECTED: 26910}, None)
    paths = [
        write_las(SPHERE_POINTS[n::3] + UTM_OFFSET, system, f"{n}.las")
        for n, system in enumerate(systems)
    ]
    assert dtmrecon.reconstruct(paths).crs == CRS(systems[0])


@pytest.mark.parametrize("system", ["EPSG:4326", {MODEL: 2, GEODETIC: 4269}])
@pytest.mark.parametrize("command", [dtmrecon.reconstruct, dtmrecon.clean, dtmrecon.density])
def test_geographic_crs_is_rejected_at_any_extent(write_las, system, command):
    with pytest.raises(InputError, match="longitude and latitude"):
        command(write_las(SPHERE_POINTS / 100 + [9, 48, 300], system, scale=1e-6))


@pytest.mark.parametrize("options", [{}, {"tile_points": 1000}])
def test_heights_in_feet_are_meshed_in_meters_and_returned_in_feet(mixed_unit_path, options):
    mesh = dtmrecon.reconstruct(mixed_unit_path, run=(run := Run()), **options)
    assert_allclose(compute_radii(mesh.vertices), RADIUS, rtol=0.005)
    assert run.facts["mesh"]["area"] == pytest.approx(4 * np.pi * RADIUS**2, rel=0.01)


@pytest.mark.parametrize("suffix", [".ply", ".obj", ".off", ".glb"])
def test_mesh_file_keeps_crs_and_loads_in_trimesh(mixed_unit_path, suffix):
    dtmrecon.reconstruct(
        mixed_unit_path, path := mixed_unit_path.with_suffix(suffix), up="z", run=(run := Run())
    )
    mesh = dtmrecon.read_mesh(path)
    assert mesh.crs == HEIGHTS_IN_FEET and run.facts["not_written"] == []
    assert_allclose(compute_radii(mesh.vertices), RADIUS, rtol=0.005)
    height = 2 * RADIUS / (1 if suffix == ".glb" else FOOT)  # GLB is in meters
    assert_allclose(trimesh.load(path).extents, [2 * RADIUS, 2 * RADIUS, height], rtol=0.01)


@pytest.mark.parametrize("name", ["a.stl", "a.ply"])
def test_omitted_crs_is_reported(mixed_unit_path, name):
    dtmrecon.reconstruct(
        mixed_unit_path, path := mixed_unit_path.with_name(name), recenter=True, run=(run := Run())
    )
    assert run.facts["not_written"] == ["coordinate system"] and not dtmrecon.read_mesh(path).crs


def test_contour_of_saved_field_keeps_crs(mixed_unit_path):
    dtmrecon.field(mixed_unit_path, path := mixed_unit_path.with_suffix(".npz"), resolution=40)
    mesh = dtmrecon.contour(path)
    assert mesh.crs == HEIGHTS_IN_FEET
    assert_allclose(compute_radii(mesh.vertices), RADIUS, rtol=0.3)


def test_info_reports_crs_and_units(mixed_unit_path):
    description = dtmrecon.info(mixed_unit_path)["crs"]
    assert description["definition"] == "EPSG:26910+8228"
    assert (description["unit"], description["height_unit"]) == ("metre", "foot")


@pytest.fixture
def classified_path(write_las):
    """Five spheres along x: ground, building, low noise, high noise and withheld ground."""
    sphere_indices = np.arange(5).repeat(1000)
    points = np.tile(SPHERE_POINTS[:1000], (5, 1)) + sphere_indices[:, None] * [100, 0, 0]
    return write_las(
        points,
        classification=np.array([2, 6, 7, 18, 2])[sphere_indices],
        withheld=sphere_indices == 4,
    )


def list_sphere_indices(points):
    return np.unique(np.rint(points[:, 0] / 100)).tolist()


@pytest.mark.parametrize("tile_points", [None, 4000])
@pytest.mark.parametrize(
    ("classes", "expected", "counts"),
    [(None, [0, 1], (0, 3000)), ("2,7", [0, 2], (2000, 1000)), ("all", [0, 1, 2, 3, 4], (0, 0))],
)
def test_noise_and_withheld_points_are_not_meshed(
    classified_path, tile_points, classes, expected, counts
):
    run = Run()
    mesh = dtmrecon.reconstruct(classified_path, classes=classes, tile_points=tile_points, run=run)
    assert list_sphere_indices(mesh.vertices) == expected
    assert (run.facts["other_classes"], run.facts["noise_or_withheld"]) == counts


def test_noise_is_removed_by_clean_and_kept_by_convert(classified_path):
    assert list_sphere_indices(dtmrecon.clean(classified_path).points) == [0, 1]
    labeled = dtmrecon.clean(classified_path, label=True)
    assert len(labeled) == 5000 and labeled.properties["outlier"][2000:].all()
    dtmrecon.convert(classified_path, copy_path := classified_path.with_suffix(".laz"))
    assert (laspy.read(copy_path).points.array == laspy.read(classified_path).points.array).all()


def test_empty_or_missing_classes_are_rejected(classified_path):
    with pytest.raises(InputError, match="no point is in --classes"):
        dtmrecon.clean(classified_path, classes=9)
    with pytest.raises(InputError, match="no numeric property `classification`"):
        dtmrecon.clean(SPHERE_POINTS, classes=2)
