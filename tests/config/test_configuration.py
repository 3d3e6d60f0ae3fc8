import re
from pathlib import Path

import pytest
import yaml

from dtmrecon import Config, InputError, config_yaml, resolve_config
from dtmrecon.config.options import CONFIG_OPTIONS
from dtmrecon.config.schema import CONFIG_KEYS, SECTION_MODELS

ROOT = Path(__file__).parents[2]


@pytest.fixture
def write_file(tmp_path):
    def write(text, name="scan.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def test_later_sources_override_earlier_ones(write_file):
    files = [write_file("field: {k: 1, q: 3}", "b.yaml"), write_file("field: {k: 2}", "a.yaml")]
    assert resolve_config(files).field.k == 2
    assert resolve_config(files[0].parent).field.k == 1  # a directory is read in order of name
    assert resolve_config(files, set=["field.k=3"]).field.k == 3
    final = resolve_config(files, set=["field.k=3"], k=4).field
    assert (final.k, final.q) == (4, 3)


def test_exclusive_key_replaces_its_earlier_alternative(write_file):
    file = write_file("field: {k: 20, resolution: 64}\nsurface: {kind: offset, eta: 2}")
    config = resolve_config(file, m0=0.1, voxel_size=2, surface="closed")
    assert (config.field.k, config.field.resolution, config.surface.eta) == (None,) * 3
    assert (config.field.m0, config.field.voxel_size) == (0.1, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_windows_encodings_and_line_endings_are_read(write_file, encoding):
    text = "# réglages\r\nfield:  \r\n  m0: 1e-3\r\n\r\n"
    text += "load:\r\n  count: 1E5\r\n  seed: '7'\r\nexport:\r\n"
    expected = resolve_config(m0=0.001, count=100_000, set="load.seed=7")
    assert resolve_config(write_file(text, encoding=encoding)).model_dump() == expected.model_dump()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("field: {resoluton: 9}", "field.resoluton: unknown key; did you mean field.resolution"),
        ("field: {voxel-size: 9}", "did you mean field.voxel_size"),
        ("field: {eta: 9}", "did you mean surface.eta"),
        ("feild: {k: 9}", r"unknown section feild; did you mean field\?"),
        ("k: 9", "did you mean field.k"),
        ("field: 9", "field is a section"),
        ("field:\nk: 9", "did you mean field.k"),
        ("field:\n  k:9", "field is a section"),
        ("field: {k: 2.5}", "field.k should be a valid integer, not 2.5"),
        ("field: {k: yes}", "field.k should be a number"),
        ("field:\n  m0: 0,01", "field.m0 should be a valid number, not '0,01'"),
        ("field: {m0: 2}", "less than or equal to 1"),
        ("surface: {eta: .nan}", "finite"),
        ("surface: {kind: shut}", "'closed'"),
        ("field: {k: 2, m0: 0.1}", "same parameter"),
        ("surface: {kind: open, eta: 1}", "level of the offset surface"),
        ("load: {crop: [1, 2, 3]}", "xmin"),
        ("load: {crop: [1, 1, 0, 2]}", "low corner"),
        ("field:\n\tk: 2", "line 2: YAML allows no tab"),
        ("field: {k: 2}\nfield: {q: 3}", "line 2: field is given twice"),
        ("field: {k: [", "line 1"),
        ("- 1", "must hold sections"),
        ("\x00\x01", "not YAML"),
        ("field: {k: !!python/object/apply:math.floor [2.5]}", "constructor"),
    ],
)
def test_errors_name_file_and_cause(write_file, text, message):
    with pytest.raises(InputError, match=f"scan.yaml.*{message}"):
        resolve_config(write_file(text))


def test_invalid_value_is_rejected_even_if_overridden(write_file):
    with pytest.raises(InputError, match=r"field\.k"):
        resolve_config(write_file("field: {k: -1}"), k=5)


def test_unknown_keyword_raises():
    with pytest.raises(TypeError, match="resolutoin"):
        resolve_config(resolutoin=9)


def test_yaml_round_trip(write_file):
    config = resolve_config(m0=1e-7, crop="0,0,1e6,5400000.123", columns=[2, "a: b"], weights="no")
    assert resolve_config(write_file(config_yaml(config))).model_dump() == config.model_dump()
    assert yaml.safe_load(config_yaml(config)) == config.model_dump(mode="json")


@pytest.mark.parametrize("stage", SECTION_MODELS)
def test_stage_files_show_the_defaults(stage):
    text = (ROOT / "configs" / f"{stage}.yaml").read_text(encoding="utf-8")
    assert text == config_yaml(Config(), [stage]), "run `make configs`"


@pytest.mark.parametrize(
    "recipe", sorted(ROOT.glob("configs/recipes/*")), ids=lambda path: path.name
)
def test_recipes_are_valid(recipe):
    assert resolve_config(recipe).model_dump() != Config().model_dump()


def test_manual_lists_every_key():
    manual = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| `(\w+\.\w+)` \|", manual, re.MULTILINE) == list(CONFIG_KEYS)


def test_options_name_keys_that_exist():
    for option in CONFIG_OPTIONS.values():
        assert {*option.key.split(), *option.related_keys.split()} <= set(CONFIG_KEYS)
