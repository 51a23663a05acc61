"""Names, labels, filters and extents in search results."""

import shutil
import unicodedata

import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

from gluon_car import Index, UserError, Words
from gluon_car.base.messages import Interface
from gluon_car.library.storage.name_index import split_tokens
from tests.support.helpers import invoke_cli
from tests.support.quick_index import build_point_pair_index

NAMES = [
    "kit/Frame_X55_v2.stl",
    "kit/x-carriage.stl",
    "kit/x-carriage-back.stl",
    "kit 2/x-carriage.obj",
    "kit 2/part_1_2.stl",
    "kit 2/part_12.stl",
    unicodedata.normalize("NFD", "Café/NightStand.stl"),
    "props/car.stl",
    "props/carrot.stl",
    "props/firehydrant.stl",
    "props/anchor_set.stl",
    "props/木の椅子.stl",
    "props/2.stl",
    "props/1a3bed4f00c0ffee1234.stl",
]


@pytest.fixture(scope="module")
def named_index(tmp_path_factory):
    """An index without SigLIP. The file `NAMES[i]` is a box of 10 + i by 5 by 2."""
    root = tmp_path_factory.mktemp("named")
    for index, name in enumerate(NAMES):
        (root / "library" / name).parent.mkdir(parents=True, exist_ok=True)
        trimesh.creation.box([10 + index, 5, 2]).export(root / "library" / name)
    trimesh.creation.cone(0.03, 0.06).export(root / "library/cone.glb")
    build_point_pair_index(root / "library", root / "index")
    with Index(root / "index") as index:
        yield index


def list_names(index, matches):
    return [match.path.relative_to(index.library).as_posix() for match in matches]


@pytest.mark.parametrize(
    ("text", "expected_name"),
    [
        ("x55", NAMES[0]),
        ("X-55 FRAME", NAMES[0]),
        ("x carriage back", NAMES[2]),
        ("xcarriageback", NAMES[2]),
        ("x-carriage.obj", NAMES[3]),
        ("kit 2/x-carriage", NAMES[3]),
        ("cafe", NAMES[6]),
        ("CAFÉ nightstands", NAMES[6]),
        ("a red car", "props/car.stl"),
        ("carr prop", "props/carrot.stl"),
        ("fire hydrant", "props/firehydrant.stl"),
        ("hydrant", "props/firehydrant.stl"),
        ("part 1/2", NAMES[4]),
        ("椅子", "props/木の椅子.stl"),
    ],
)
def test_names_match_without_siglip(named_index, text, expected_name):
    matches = named_index.search_text(text)
    assert list_names(named_index, matches)[0] == expected_name
    assert matches[0].matched == ["name"]


@pytest.mark.parametrize("name", NAMES)
def test_exact_name_ranks_first(named_index, name):
    basename = name.rpartition("/")[2]
    for text in (name, basename, basename.upper(), basename.removesuffix(".stl")):
        result = named_index.ask(Words(text))
        assert result.close and result.matches[0].path.stem == basename.rpartition(".")[0]


@pytest.mark.parametrize("text", ["bed", "horse", "2 wheels", "F12"])
def test_hash_fragments_and_incidental_substrings_do_not_match(named_index, text):
    result = named_index.ask(Words(text))
    assert (result.matches, result.close) == ([], False)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"\"'*^:(){}-+\\/.é椅\0 ", "NEAR", "OR", "stem", "car"])))
def test_query_syntax_is_plain_text(named_index, pieces):
    distances = [match.distance for match in named_index.search_text("".join(pieces) + " carrot")]
    assert distances and distances == sorted(distances) and 0 <= distances[0] <= distances[-1] <= 2


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.from_regex(r"[a-z]{1,6}", fullmatch=True)), st.sampled_from("_-. +"))
def test_tokens_do_not_depend_on_separator_or_case(words, separator):
    for text in (separator.join(words), separator.join(words).upper()):
        assert split_tokens(text) == words


def test_slash_in_a_query_makes_no_exact_match_of_its_last_component(named_index):
    assert not named_index.ask(Words("bolt 1/2")).close


def test_labels_are_used_for_text_matching_and_filtering(named_index):
    ids = {entry.name: entry.id for entry in named_index.list_entries()}
    labels = {ids["props/2.stl"]: "Wheel Hub", ids["props/car.stl"]: ""}
    (match,) = named_index.ask(Words("hubs"), labels=labels).matches
    assert (match.path.name, match.matched) == ("2.stl", ["label"])
    for label, expected_name in {"wheel hub": "props/2.stl", "": "props/car.stl"}.items():
        result = named_index.ask(Words("props"), labels=labels, label=label)
        assert list_names(named_index, result.matches) == [expected_name]


@pytest.mark.parametrize(
    ("filters", "expected_names"),
    [
        ({"folder": "kit"}, NAMES[:3]),
        ({"folder": "./Café/"}, [NAMES[6]]),
        ({"format": ".OBJ"}, [NAMES[3]]),
        ({"smallest": 11, "largest": 13, "format": "stl"}, NAMES[1:3]),
        ({"smallest": 60, "largest": 60}, ["cone.glb"]),
        ({"folder": "kit", "format": "obj"}, []),
    ],
)
def test_filters_apply_to_text_and_shape_queries(named_index, filters, expected_names):
    flags = [f"--{name}={value}" for name, value in filters.items()]
    queries = named_index.library / NAMES[0], "--text", "kit cafe cone"
    for result in invoke_cli("search", *queries, "--index", named_index.folder, *flags, "--json"):
        assert {match["path"] for match in result["matches"]} == {
            str(named_index.library / name) for name in expected_names
        }


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        (["--folder", "ki"], "--folder 'ki' matches no indexed shape"),
        (["--format", "step"], "the library has: glb, obj, stl"),
        (["--label", "chair"], "--label 'chair'"),
        (["--smallest", "5", "--largest", "4"], "--smallest must not exceed --largest"),
        (["--largest", "nan"], "--largest must be non-negative"),
        (["--size-within", "0.2"], "--size-within requires a mesh or point cloud"),
    ],
)
def test_inapplicable_filter_is_an_error(named_index, flags, expected_text):
    with pytest.raises(UserError) as raised:
        invoke_cli("search", "--text", "car", "--index", named_index.folder, *flags)
    assert expected_text in raised.value.format(Interface.CLI)


def test_matches_have_extents_and_missing_files_are_marked(named_index, tmp_path):
    library = shutil.copytree(named_index.library, tmp_path / "library")
    index_directory = shutil.copytree(named_index.folder, tmp_path / "index")
    (library / "props/car.stl").rename(library / "props/wagon.stl")
    build_point_pair_index(library, index_directory)
    (library / "cone.glb").unlink()
    command = "search", "--text", "cone", "--text", "wagon", "--index", index_directory
    (cone,), (wagon,) = (result["matches"] for result in invoke_cli(*command, "--json"))
    assert (cone["extents"], cone["unit"]) == (pytest.approx([60] * 3, 1e-4), "mm")
    assert (wagon["extents"], wagon["unit"]) == ([17, 5, 2], None)
    assert cone["missing"] and not wagon["missing"]
    output = invoke_cli(*command, "--html", tmp_path / "page.html")
    assert "60 x 60 x 60 mm" in output and output.count("(missing)") == 1
    assert (tmp_path / "page.html").read_text("utf-8").count("(missing)") == 1
