"""Ground classification, on analytic terrain and simulated surveys. Lengths are in meters."""

import landscapes
import laspy
import numpy as np
import pyproj
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import dtmrecon
from dtmrecon.cli import main


def classify_points(points, **options):
    return dtmrecon.ground(points, **options).properties["classification"]


def generate_xy(size, density=1.0):
    rng = np.random.default_rng(0)
    return landscapes.generate_pulse_positions(rng, size, density).T - size / 2


def write_survey_las(path, survey, point_format=6, crs=None, meters_per_unit=1.0):
    header = laspy.LasHeader(point_format=point_format, version="1.4")
    header.scales = [0.001] * 3
    if crs:
        header.add_crs(pyproj.CRS(crs))
    las = laspy.LasData(header)
    las.x, las.y, las.z = survey.points.T / meters_per_unit
    las.return_number, las.number_of_returns = (
        np.ones_like(survey.classes),
        2 - survey.is_last_return,
    )
    las.intensity = np.arange(len(survey.points)) % 1000
    las.write(path)
    return las


def test_default_settings_classify_every_landscape():
    results = []
    for name in landscapes.LANDSCAPES:
        points, expected, *_ = landscapes.simulate_airborne_survey(
            name, size=280, density=0.35, seed=21
        )
        results.append((predicted := classify_points(points), expected))
        assert landscapes.compute_kappa(predicted == 2, expected == 2) > 96, name
    predicted, expected = np.hstack(results)
    assert all(
        landscapes.compute_kappa(predicted == code, expected == code) > 85 for code in (7, 18)
    )


def test_cliffs_terraces_and_embankments_are_ground():
    x, y = generate_xy(120)
    for heights in (
        20.0 * (0.8 * x + 0.6 * y > 5),
        2.0 * np.floor(x / 10),
        3.0 * np.floor((x + y) / 28),
        np.clip(5 - (abs(x + y) - 4) / 2, 0, 5),
        40 - 0.9 * np.hypot(x, y),
    ):
        assert (classify_points(np.c_[x, y, heights]) == 2).mean() > 0.99


def test_bridge_deck_is_object_and_banks_are_ground():
    x, y = generate_xy(120)
    is_deck = (abs(y) < 5) & (abs(x) < 28)
    predicted = classify_points(np.c_[x, y, np.where(is_deck, 8, np.clip(abs(x) - 20, 0, 8))])
    assert (predicted[is_deck & (abs(x) < 16)] == 1).all() and (
        predicted[~is_deck] == 2
    ).mean() > 0.99


def test_four_hectare_roof_is_object():
    x, y = generate_xy(330, 0.3)
    is_roof = (abs(x) < 90) & (abs(y) < 115)
    assert (
        classify_points(np.c_[x, y, np.where(is_roof, 11, 0.01 * x)]) == np.where(is_roof, 1, 2)
    ).all()


@pytest.mark.parametrize(("density", "noise_fraction"), [(1, 0.05), (12, 0.1)])
def test_scattered_and_clustered_low_noise_is_detected(density, noise_fraction):
    rng, (x, y) = np.random.default_rng(1), generate_xy(60, density)
    count = int(noise_fraction * len(x))
    noise_cluster = np.c_[rng.uniform(5, 17, (80, 2)), rng.normal(-14, 1, 80)]
    noise_points = np.r_[
        np.c_[rng.uniform(-30, 30, (count, 2)), -rng.uniform(2, 30, count)], noise_cluster
    ]
    points = np.r_[np.c_[x, y, rng.normal(0, 0.03, len(x))], noise_points]
    points[:, 2] += 0.2 * points[:, 0]
    predicted = classify_points(points)
    assert (predicted[len(x) :] == 7).all() and (predicted[: len(x)] == 2).mean() > 0.999


def test_sparse_forest_floor_is_not_noise():
    rng, (x, y) = np.random.default_rng(2), generate_xy(120, 2)
    is_floor = rng.random(len(x)) < 0.04
    canopy = 25 + 3 * np.sin(x / 3) * np.sin(y / 4) - rng.exponential(4, len(x)).clip(0, 20)
    predicted = classify_points(np.c_[x, y, 0.2 * x + np.where(is_floor, 0, canopy)])
    assert landscapes.compute_kappa(predicted == 2, is_floor) > 95


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.sampled_from([1, 2, 3, 14, 40, 400]), st.integers(-3, 8))
def test_classes_are_independent_of_point_order(seed, count, exponent):
    rng = np.random.default_rng(seed)
    cloud = rng.normal(size=(count, 3)) * 10.0**exponent * rng.integers(0, 2, 3) + 1e4
    order, predicted = rng.permutation(count), classify_points(cloud)
    assert (
        set(predicted) <= {1, 2, 7, 18}
        and (classify_points(cloud[order]) == predicted[order]).all()
    )


@pytest.mark.parametrize("point_format", [1, 6])
def test_las_output_changes_only_replaceable_classes(tmp_path, point_format):
    survey = landscapes.simulate_airborne_survey("village", size=90, noise_fraction=0.004)
    las = write_survey_las(tmp_path / "in.las", survey, point_format)
    input_classes = np.resize(np.uint8([0, 1, 2, 0, 0, 6, 9]), len(las))
    las.classification, las.withheld = input_classes, np.arange(len(las)) % 50 == 0
    las.write(tmp_path / "in.las")
    arguments = ["ground", str(tmp_path / "in.las"), "-o", str(tmp_path / "out.laz")]
    assert "assumed to be in meters" in CliRunner().invoke(main, arguments).stderr
    output = laspy.read(tmp_path / "out.laz")
    predicted, is_replaceable = np.array(output.classification), input_classes <= 2
    for name in set(las.point_format.dimension_names) - {"classification"}:
        assert np.array_equal(output[name], las[name])
    assert (predicted[~is_replaceable] == input_classes[~is_replaceable]).all()
    assert set(predicted[is_replaceable & (survey.classes == 18)]) == {
        18 if point_format == 6 else 1
    }
    expected = (survey.classes == 2) & (np.array(las.withheld) == 0)
    assert landscapes.compute_kappa(predicted[is_replaceable] == 2, expected[is_replaceable]) > 98


def test_only_last_returns_can_be_ground():
    x, y = generate_xy(30)
    return_numbers = np.resize([1, 2, 0], len(x))
    returns = {"ReturnNumber": return_numbers, "NumberOfReturns": np.full(len(x), 2)}
    predicted = classify_points(dtmrecon.PointCloud(np.c_[x, y, 0 * x], properties=returns))
    assert (predicted == np.where(return_numbers == 1, 1, 2)).all()
    returns["ReturnNumber"][:] = 1
    with pytest.raises(dtmrecon.InputError, match="last returns"):
        classify_points(dtmrecon.PointCloud(np.c_[x, y, 0 * x], properties=returns))


def test_feet_and_meters_give_same_classes(tmp_path):
    survey = landscapes.simulate_airborne_survey("village", size=90)
    write_survey_las(tmp_path / "m.las", survey)
    write_survey_las(tmp_path / "ft.las", survey, crs="EPSG:2992", meters_per_unit=0.3048)
    run = dtmrecon.Run()
    assert (
        classify_points(tmp_path / "ft.las", run=run) == classify_points(tmp_path / "m.las")
    ).mean() > 0.998
    assert not run.facts["metres_assumed"]


def test_tiled_run_matches_untiled_across_roof_wider_than_tile(tmp_path):
    survey = landscapes.simulate_airborne_survey(
        "industry", size=400, density=0.25, noise_fraction=0.1, seed=3
    )
    write_survey_las(source := tmp_path / "in.las", survey)
    run = dtmrecon.Run()
    assert dtmrecon.ground(source, tmp_path / "tiled.las", tile_points=6000, run=run) is None
    dtmrecon.ground(source, tmp_path / "whole.las")
    assert run.facts["tiles"] >= 8
    assert (tmp_path / "tiled.las").read_bytes() == (tmp_path / "whole.las").read_bytes()
    assert {path.name for path in tmp_path.iterdir()} == {"in.las", "tiled.las", "whole.las"}


def test_csv_classes_may_be_blank_but_not_text(tmp_path):
    x, y = generate_xy(10)
    for class_value, name in (("", "blank.csv"), ("lawn", "words.csv")):
        rows = (f"{a},{b},0,{class_value if a > 0 else 6}" for a, b in zip(x, y, strict=True))
        (tmp_path / name).write_text("\n".join(["x,y,z,classification", *rows]))
    assert (classify_points(tmp_path / "blank.csv") == np.where(x > 0, 2, 6)).all()
    with pytest.raises(dtmrecon.InputError, match="rename"):
        classify_points(tmp_path / "words.csv")


def test_sparse_survey_is_ground_but_distant_outlier_is_not():
    x, y = generate_xy(3000, 1e-4)
    predicted = classify_points(np.r_[np.c_[x, y, 0.01 * x], [[50_000, 0, 0]]])
    assert (predicted[:-1] == 2).all() and predicted[-1] != 2


@pytest.mark.parametrize(("name", "density"), [("village", 1), ("forest", 8)])
def test_classification_tolerates_one_third_outliers(name, density):
    points, expected, *_ = landscapes.simulate_airborne_survey(name, size=70, density=density)
    low, high = np.quantile(points, [0.01, 0.99], axis=0) + [[0, 0, -20], [0, 0, 20]]
    predicted = classify_points(
        np.r_[points, np.random.default_rng(0).uniform(low, high, (len(points) // 2, 3))]
    )
    assert landscapes.compute_kappa(predicted[: len(points)] == 2, expected == 2) > 96
