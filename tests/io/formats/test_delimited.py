"""The delimited text reader, on the variants that common programs write."""

from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dtmrecon.core.errors import InputError
from dtmrecon.io import read_points, read_text

POINTS = [[1.5, -2.25, 3.125], [4.75, 5.5, -6.0], [-7.5, 8.25, 0.001], [10.5, 11.25, 12.5]]


def format_lines(template, points=POINTS):
    return "".join(template.format(*point, i=i + 1) + "\n" for i, point in enumerate(points))


SPACE_SEPARATED, COMMA_SEPARATED = format_lines("{} {} {}"), format_lines("{},{},{}")
TEXT_VARIANTS = {
    "plain": SPACE_SEPARATED,
    "no last line ending": SPACE_SEPARATED.strip(),
    "CRLF": SPACE_SEPARATED.replace("\n", "\r\n"),
    "CR": SPACE_SEPARATED.replace("\n", "\r"),
    "DOS end of file": COMMA_SEPARATED + "\x1a",
    "byte-order mark": "\ufeff" + COMMA_SEPARATED,
    "UTF-16": format_lines("{}\t{}\t{}\r").encode("utf-16"),
    "code page": ("Höhe über NN\n" + SPACE_SEPARATED).encode("cp1252"),
    "aligned exponents": format_lines("{:16.6E}{:16.6E}{:16.6E}"),
    "Fortran exponents": format_lines("{:E} {:E} {:E}").replace("E", "D"),
    "typographic minus": SPACE_SEPARATED.replace("-", "−"),
    "tabs that align": "1.5\t\t-2.25\t3.125\n" + format_lines("{}\t{}\t{}", POINTS[1:]),
    "comma and space": format_lines("{}, {}, {}"),
    "pipes": format_lines("{}|{}|{}"),
    "separator at the end": format_lines("{};{};{};"),
    "empty first column": format_lines(",{},{},{}"),
    "decimal comma, semicolons": format_lines("{};{};{}").replace(".", ","),
    "decimal comma, spaces": SPACE_SEPARATED.replace(".", ","),
    "decimal comma, tabs": format_lines("{}\t{}\t{}").replace(".", ","),
    "decimal comma, quotes": format_lines('"{}","{}","{}"').replace(".", ","),
    "empty rows": ",,\n" + format_lines("{},{},{}\n,,\n"),
    "comments": "# scan\n// of a wall\n" + format_lines("{} {} {} # checked\n% next"),
    "title": "Site 12, surveyed 2024-03-01\n\n" + SPACE_SEPARATED,
    "title of three words": "Scan of wall\n" + format_lines("{} {} {}"),
    "title and header": "Site 12,,\n,,\nx,y,z\n" + COMMA_SEPARATED,
    "separator hint": "sep=;\nx;y;z\n" + format_lines("{};{};{}"),
    "units under the header": "z,x,y\nm,m,m\n" + format_lines("{2},{0},{1}"),
    "units in the header": "Z (m) X (m) Y (m)\n" + format_lines("{2} {0} {1}"),
    "header in a comment": "# columns: id z y x\n" + format_lines("{i} {2} {1} {0}"),
    "prose in a comment": "# points in x y z order\n" + format_lines("{} {} {} 7 8 9"),
    "CloudCompare": "//X,Y,Z,Roughness (0.05)\n4\n" + format_lines("{},{},{},0.5"),
    "ParaView": '"Normals:0","Points:0","Points:1","Points:2"\n' + format_lines("1,{},{},{}"),
    "survey names": "Point,Northing,Easting,Elevation,Code\n"
    + format_lines("P{i},{1},{0},{2},TREE"),
    "two words in a name": "Point ID Y X Z\n" + format_lines("P{i} {1} {0} {2}"),
    "two axes named": "y,x,depth\n" + format_lines("{1},{0},{2}"),
    "other names": "a,b,c\n" + COMMA_SEPARATED,
    "pandas": ",x,y,z\n" + format_lines("{i},{},{},{}"),
    "pandas without names": "0,1,2\n" + COMMA_SEPARATED,
    "pandas index without names": ",0,1,2\n" + format_lines("{i},{},{},{}"),
    "R": '"x" "y" "z"\n' + format_lines('"{i}" {} {} {}'),
    "label first": format_lines("P{i} {} {} {}"),
    "date first": format_lines("2024-03-0{i},{},{},{}"),
    "quoted note": "note,x,y,z\n" + format_lines('"kerb, ""top"" #2",{},{},{}'),
    "inch mark": "note,x,y,z\n" + format_lines('6" pipe,{},{},{}'),
    "note on some rows": format_lines("{} {} {} top of kerb", POINTS[:1])
    + format_lines("{} {} {}", POINTS[1:]),
    "count": "4\n" + SPACE_SEPARATED,
    "two counts": "1\n"
    + format_lines("{} {} {}", POINTS[:1])
    + "3\n"
    + format_lines("{} {} {}", POINTS[1:]),
    "concatenated files": "x,y,z\n" + format_lines("{},{},{}\nx,y,z"),
    "total": "id,x,y,z\n" + format_lines("{i},{},{},{}") + "Total,9.25,22.75,9.626\n",
    "COLMAP": "# ID, X, Y, Z, TRACK[] as (IMAGE, POINT)\n"
    + "".join(f"9 {x} {y} {z}" + " 3 4" * i + "\n" for i, (x, y, z) in enumerate(POINTS)),
    "long preamble": "# remark\n" * 9000 + "z y x\n" + format_lines("{2} {1} {0}"),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variants_give_identical_points(save_file, text_block_size, variant):
    cloud = read_points(save_file("cloud.TXT", TEXT_VARIANTS[variant]))
    assert cloud.points.tolist() == POINTS
    assert cloud.dropped == 0


@pytest.mark.parametrize(
    "missing_value", ["nan", "-inf", "1.#QNAN", "-nan(ind)", "NA", "#N/A", "", "1e308"]
)
@pytest.mark.parametrize("row", ["{0},{0},1.5", "1.5,{0},{0}"])
def test_nonfinite_rows_are_dropped_and_counted(save_file, text_block_size, missing_value, row):
    row = row.format(missing_value) + "\n"
    cloud = read_points(save_file("cloud.csv", COMMA_SEPARATED + row + COMMA_SEPARATED + row))
    assert (cloud.points.tolist(), cloud.dropped) == (2 * POINTS, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SPACE_SEPARATED + "1.5 2", "line 5 has 2 values instead of 3"),
        (SPACE_SEPARATED + "7", "line 5 has 1 value instead of 3"),
        ("1.5 2.5\n" + SPACE_SEPARATED, "line 1 has 2 values instead of 3"),
        (SPACE_SEPARATED + "1 2 3 4 5 6\n" + SPACE_SEPARATED, "line 5 has 6 values instead of 3"),
        ("\n# a\n" + SPACE_SEPARATED + "1 two 3\n", "line 7: 'two' is not a number"),
        ("1.5 two 3.5\n" + SPACE_SEPARATED, "line 1: 'two' is not a number"),
        (
            "x,y,z,note\nabout 1,2.5,3.5,a\n" + format_lines("{},{},{},b"),
            "line 2: 'about 1' is not a",
        ),
        (SPACE_SEPARATED + "1_0 2 3\n", "line 5: '1_0' is not a number"),
        (format_lines("[{}, {}, {}, 1.5, 2.5]"), "line 1: '\\[1.5' is not a number"),
        (format_lines("512,00{i}.5\t{}\t{}\t{}"), "line 1: .* no thousands separator"),
        (format_lines("{};{};{}") + "1,234;2.5;3.5\n", "line 5: .* one kind of decimal mark"),
        ("x,y,z\n" + COMMA_SEPARATED.replace(".", ","), "both separators and decimal marks"),
        (COMMA_SEPARATED.replace(".", ","), "both separators and decimal marks"),
        ("Scan time X Y Z\n" + format_lines("0.5 {} {} {}"), "5 words for 4 columns"),
        ("ncols 3\nnrows 4\ncellsize 2\n" + SPACE_SEPARATED, "raster"),
        (3 * ("1.5 " * 40 + "\n"), "3 rows of 40 values.*transpose"),
        pytest.param("1 " * 300_000, "a line is longer", id="one long line"),
        ("9\n" + SPACE_SEPARATED, "truncated: 9 points declared, 4 present"),
        (format_lines("{i} {} {} {}"), "column 1 looks like a row number.*--columns 2,3,4"),
        (format_lines("{i}07 {} {} {}"), "column 1 looks like a row number"),
        (
            "a,b,c,d\n" + format_lines("{},{},{},1"),
            "no x, y, z among the columns a, b, c, d.*--columns",
        ),
        ("x,y,z,X\n" + format_lines("{},{},{},1"), "two columns are named x"),
        (format_lines("{} {}"), "3 coordinates are needed, not 2"),
        ("x,y,z\n", "no line holds numbers"),
        ("", "empty"),
        (b"\x89PNG\r\n\0\0\0", "binary data"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_parse_errors_name_file_and_cause(save_file, text_block_size, text, message):
    with pytest.raises(InputError, match=f"cloud.xyz: .*{message}"):
        read_points(save_file("cloud.xyz", text))


@pytest.mark.parametrize("prefix_line", ["0 0 0\n", "nan nan nan\n", "\n"])
def test_decimal_comma_is_detected_after_long_prefix(save_file, prefix_line):
    cloud = read_points(save_file("a.xyz", prefix_line * 1000 + SPACE_SEPARATED.replace(".", ",")))
    assert cloud.points[-4:].tolist() == POINTS


@pytest.mark.parametrize("columns", ["c,B,a", "3,2,1", ["c", 2, "1"]])
def test_columns_are_selected_by_name_or_number(save_file, columns):
    cloud = read_points(
        save_file("t.csv", "a,b,c,d\n" + format_lines("{2},{1},{0},{i}")), columns=columns
    )
    assert cloud.points.tolist() == POINTS
    assert cloud.properties["d"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("columns", "message"),
    [("x,y,w", "no column 'w'"), ("0,1,2", "no column '0'"), ("x,1,z", "twice")],
)
def test_invalid_column_selection_is_rejected(save_file, columns, message):
    with pytest.raises(InputError, match=f"--columns.*{message}"):
        read_points(save_file("t.csv", "x,y,z\n" + COMMA_SEPARATED), columns=columns)


@pytest.mark.parametrize("template", ["{!r}", "{:.3f}", "{:+.6E}", "{:.18e}", "{:.25f}", "{:.0f}"])
def test_numbers_are_correctly_rounded(save_file, template):
    rng = np.random.default_rng(0)
    values = rng.normal(size=1500) * 10 ** rng.uniform(-30, 14, 1500)
    ties = [(Decimal(value) + Decimal(np.nextafter(value, np.inf))) / 2 for value in values]
    tokens = [template.format(value) for value in values.tolist()]
    tokens += [f"{tie:.{16 + index % 20}e}" for index, tie in enumerate(ties)]
    cloud = read_points(save_file("a.xyz", format_lines("{} {} {}", np.reshape(tokens, (-1, 3)))))
    assert cloud.points.tobytes() == np.array(list(map(float, tokens))).tobytes()


def test_any_dimension_infers_coordinate_count(save_file):
    def read_dimension(name, text, **options):
        return read_points(save_file(name, text), any_dimension=True, **options).points.shape[1]

    five_columns = format_lines("{},{},{},0.5,0.25")
    assert read_dimension("t.csv", format_lines("{i}")) == 1
    assert read_dimension("t.csv", format_lines("{},{}")) == 2
    assert read_dimension("t.csv", "x,y,label\n" + format_lines("{},{},{i}")) == 2
    assert read_dimension("t.csv", "x,y,z,u,v\n" + five_columns) == 3
    assert read_dimension("t.xyz", five_columns) == 3
    assert read_dimension("t.csv", format_lines("{},{},{},0.5,0.25,iris"), columns="all") == 5
    assert read_dimension("t.csv", five_columns, columns="all", weights=5) == 4
    with pytest.raises(InputError, match="--columns all"):
        read_dimension("t.csv", five_columns)


def test_weights_require_explicit_column(save_file):
    path = save_file(
        "t.csv", "x,y,z,Weight,signed\n" + format_lines("{0},{1},{2},{i},{0}") + "1,2,3,nan,1\n"
    )
    assert read_points(path).weights is None
    for selector in "weight", 4:
        cloud = read_points(path, weights=selector)
        assert (cloud.weights.tolist(), cloud.dropped) == ([1, 2, 3, 4], 1)
    with pytest.raises(InputError, match="0 or more"):
        read_points(path, weights="signed")
    with pytest.raises(InputError, match=r"no column 'mass'.*x, y, z, Weight"):
        read_points(path, weights="mass")


@pytest.mark.parametrize(
    ("name", "extra_cells", "normal", "color"),
    [
        ("a.xyz", "0.6 0 0.8", [0.6, 0, 0.8], None),
        ("a.xyz", "0 0 0", None, None),
        ("a.xyzn", "0 0 2", [0, 0, 2], None),
        ("a.xyz", "200 120 40", None, [200, 120, 40]),
        ("a.xyzrgb", "1 0.2 0", None, [255, 51, 0]),
        ("a.txt", "200 120 40 0 1 0", [0, 1, 0], [200, 120, 40]),
        ("a.pts", "17 200 120 40", None, [200, 120, 40]),
        ("a.txt", "17 200 120 40", None, None),
        ("a.xyz", "0.5 7 1000", None, None),
    ],
)
def test_unnamed_normals_and_colors_are_inferred(save_file, name, extra_cells, normal, color):
    cloud = read_points(save_file(name, format_lines("{} {} {} " + extra_cells)))
    assert (None if cloud.normals is None else cloud.normals[0].tolist()) == normal
    assert (None if cloud.colors is None else cloud.colors[0].tolist()) == color


def test_text_and_long_integer_columns_become_properties(save_file, text_block_size):
    text = "x,y,z,time,note\n" + format_lines('{},{},{},170000000000000000{i},"kerb, {i}"')
    properties = read_points(save_file("t.csv", text)).properties
    assert_array_equal(properties["time"], 1_700_000_000_000_000_001 + np.arange(4))
    assert properties["note"].tolist() == [f"kerb, {i}" for i in (1, 2, 3, 4)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_text_handles_bom_and_crlf(save_file, encoding):
    assert read_text(save_file("c.yaml", "η: 1\r\nk: 2\r\n".encode(encoding))) == "η: 1\nk: 2\n"


def test_19_digit_integers_are_read_exactly(save_file, text_block_size):
    ids = [[2**60 + n, 1_700_000_000_123_456_789 + n] for n in range(9)]
    rows = "".join(f"{n}.5,{n % 3}.25,{n % 2}.75,{a},{b}\n" for n, (a, b) in enumerate(ids))
    properties = read_points(save_file("a.csv", "x,y,z,id,time_ns\n" + rows)).properties
    assert np.column_stack([properties["id"], properties["time_ns"]]).tolist() == ids
