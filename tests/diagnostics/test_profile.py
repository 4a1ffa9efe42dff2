"""The profile of a config's data, and the check of its output format."""

from pathlib import Path

import msgspec
import pytest
from harness import TOY, config_of, write_edges

from shardwalk.diagnostics.profile import profile_data
from shardwalk.errors import UserError
from shardwalk.graph.connect import open_local_graph

RING = [(n % 100, (n * 7 + n // 100) % 100) for n in range(400)]


def profile(files, **settings):
    paths = {name: write_edges(f"{name}.tsv", edges) for name, edges in files.items()}
    return profile_data(config_of(etype2files=paths, **settings))


def test_the_counts_are_those_of_the_files():
    edges = [("a", "b"), ("a", "b"), ("a", "a"), ("a", "c"), ("d", "b")]
    found = profile({"n2n": edges}, ntype2files={"n": write_edges("n.tsv", [("n", "z")])})
    assert msgspec.to_builtins(found.types) == {"n": {"nodes": 4, "isolated": 1}}
    assert msgspec.to_builtins(found.relations["n2n"]) == {
        "edges": 5,
        "weighted": False,
        "duplicates": 1,
        "self_loops": 1,
        "sources": {"nodes": 2, "median": 2.5, "mean": 2.5, "largest": 4, "largest_id": "a"},
        "destinations": {"nodes": 3, "median": 1, "mean": 5 / 3, "largest": 3, "largest_id": "b"},
    }
    assert "n2n: 5 edges, 1 duplicate, 1 self-loop" in str(found)


def test_sound_data_has_no_likely_mistake():
    found = profile_data(
        config_of(eval={"test": str(TOY / "held_out.tsv"), "etype": "user2buy2item"})
    )
    assert (found.likely_mistakes, found.held_out_edges, found.translated_config) == ([], 960, None)
    assert "held out: 960 edges" in str(found)


@pytest.mark.parametrize(
    ("files", "held_out", "mistake"),
    [
        ({"u2i": [*RING, ("null", 1)]}, None, "u has the id 'null'"),
        ({"u2i": [*RING, (1, "Total")]}, None, "i ids are integers, but for 1, such as 'Total'"),
        ({"u2i": RING + RING}, None, "50% of the edges repeat"),
        ({"u2i": RING + [(n, -1) for n in range(200)]}, None, "i '-1' is in 33% of the edges"),
        ({"u2u": [(n, n) for n in range(99)]}, None, "most edges are self-loops"),
        (
            {"u2i": [(f"r{n}", a, 1 + b % 3) for n, (a, b) in enumerate(RING)]},
            None,
            "numbers the rows",
        ),
        ({"u2i": RING, "u2buy2i": [(f"u{a}", b) for a, b in RING]}, None, "have no u in common"),
        ({"u2i": RING}, [(1, "i7")], "100% of the held-out edges have a i that is in no"),
        ({"u2i": RING}, [RING[5], (0, 50)], "the training edges hold 1 held-out edge"),
    ],
)
def test_each_likely_mistake_is_named_alone(files, held_out, mistake):
    settings = {"eval": {"test": write_edges("test.tsv", held_out)}} if held_out else {}
    (found,) = profile(files, **settings).likely_mistakes
    assert mistake in found


def test_nothing_is_said_twice_though_a_time_hold_out_reads_the_file_three_times(caplog):
    rows = [(*edge, 1715000000 + n) for n, edge in enumerate(RING)]
    files = {"u2i": [("u", "i", "time"), *rows, ("cut",)]}
    with caplog.at_level("INFO", "shardwalk"):
        found = profile(files, eval={"hold_out": 0.1, "time_column": "time"}, max_bad_lines=1)
    assert sum("1 bad line" in mistake for mistake in found.likely_mistakes) == 1
    said = [line for line in caplog.messages if not line.startswith("Loading")]
    assert said
    assert len({*said, *found.likely_mistakes}) == len(said) + len(found.likely_mistakes)


def test_one_relation_with_other_ids_is_one_mistake_however_many_it_differs_from():
    files = dict.fromkeys(["u2a2i", "u2b2i", "u2d2i"], RING)
    (found,) = profile(files | {"u2c2i": [(f"u{a}", b) for a, b in RING]}).likely_mistakes
    assert "u2c2i" in found


@pytest.mark.parametrize(
    ("field", "keys"), [("s kind:a", {"slots": ["kind"]}), ("f 0.5", {"dense_features": True})]
)
def test_features_that_cover_almost_no_node_are_a_likely_mistake(field, keys):
    def mistakes(ids):
        nodes = write_edges("nodes.tsv", [("i", one, field) for one in ids])
        return profile({"u2i": RING}, ntype2files={"i": nodes}, **keys).likely_mistakes

    assert mistakes(range(60)) == []
    (found,) = mistakes([0, 1, *range(1000, 1100)])
    assert "only 2 of the 100 i nodes with an edge have features" in found


def test_a_catalogue_s_columns_are_described_and_its_coverage_is_judged(caplog):
    def mistakes(ids):
        rows = [("id", "colour", "price"), *((n, "rgb"[n % 3], n / 4) for n in ids)]
        return profile({"u2i": RING}, features={"i": write_edges("i.tsv", rows)}).likely_mistakes

    with caplog.at_level("INFO", "shardwalk"):
        assert mistakes(range(100)) == []
    assert all(word in caplog.text for word in ("colour", "category", "price", "number"))
    (found,) = mistakes(range(80, 200))
    assert "20 of the graph's 100 i nodes" in found
    with pytest.raises(UserError, match="it has 0 of the graph's 100 i nodes"):
        mistakes(range(500, 600))


def test_a_translated_config_shows_no_secret():
    found = profile(
        {"u2i": RING},
        model_type="WalkBasedModel",
        output_format="tsv",
        warm_start_from="https://ann:hunter2@127.0.0.1/old?sig=abc123",
    )
    assert "127.0.0.1/old" in found.translated_config
    assert not any(secret in str(found) for secret in ("hunter2", "abc123"))


def test_held_out_edges_are_read_like_their_relation_unless_told_otherwise():
    table = [("kind", "what", "who"), ("buy", 1, "a"), ("buy", 2, "b"), ("see", 1, "b")]
    keys = {"columns": ["who", "what"], "where": {"u2i": "kind=buy"}}
    alike = {"test": write_edges("alike.tsv", table)}
    plain = {"test": write_edges("plain.tsv", [("a", 2)]), "columns": [1, 2]}
    assert profile({"u2i": table}, eval=alike, **keys).held_out_edges == 2
    assert profile({"u2i": table}, eval=plain, **keys).held_out_edges == 1


@pytest.mark.parametrize(
    ("name", "output_format", "refusal"),
    [
        ("a\tb", "tsv", r"tsv cannot hold the u id 'a\\tb', which has a tab.*output_format: npy"),
        ("a\nb", "npy", "which has a line end"),
    ],
)
def test_a_format_that_cannot_hold_an_id_is_refused(name, output_format, refusal):
    Path("edges.csv").write_text(f'x,1\n"{name}",2\ny,3\n')
    with pytest.raises(UserError, match=refusal):
        profile_data(config_of(etype2files={"u2i": "edges.csv"}, output_format=output_format))


def test_a_table_that_two_relations_read_is_described_once(caplog):
    Path("events.csv").write_text("user,item,event\na,x,buy\nb,y,click\n")
    files = dict.fromkeys(["user2buy2item", "user2click2item"], "events.csv")
    where = {"user2buy2item": "event=buy", "user2click2item": "event=click"}
    with caplog.at_level("INFO", "shardwalk"):
        open_local_graph(config_of(etype2files=files, where=where))
    assert caplog.text.count("separator comma") == 1
    assert caplog.text.count("took 1 of 2 rows") == 2
