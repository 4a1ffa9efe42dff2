"""Which columns and rows of a table become edges, labels, names and nodes."""

import logging
import operator

import pandas as pd
import pytest
from harness import config_of
from hypothesis import given
from hypothesis import strategies as st
from reading import read, read_as_advised, rows_of, source_of, write

from shardwalk.config.schema import Relation
from shardwalk.config.where import Condition, parse_where
from shardwalk.data import blocks
from shardwalk.data.column_names import names_one_type
from shardwalk.data.float_ids import canonical_ids
from shardwalk.data.sources import (
    edge_source,
    feature_source,
    held_out_source,
    later_source,
    two_columns,
)
from shardwalk.errors import UserError
from shardwalk.ids import Ids


@pytest.fixture(params=["csv", "parquet", "jsonl"])
def table(request):
    """Writes columns in each of the formats that have a parser of their own."""

    def write_table(**columns):
        frame, path = pd.DataFrame(columns), f"table.{request.param}"
        if request.param == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        else:
            getattr(frame, f"to_{request.param}")(path, index=False)
        return path

    return write_table


@pytest.mark.parametrize(
    ("relation", "header", "edge"),
    [
        *(("user2item", f"user,item,{n}", "1 2") for n in ("hour", "position", "sessionid", "x")),
        *(("user2item", f"user,item,{n}", "1 2 3") for n in ("Quantity", "play_count", "rating")),
        ("user2item", "product_id,customer_id", "2 1"),
        ("user2item", "thing,buyer", "2 1"),
        ("item2user", "customer,sku", "2 1"),
        ("user2item", "source,visitor,product_name,product_id", "2 4"),
        ("user2item", "StockCode,rating,CustomerID,weight", "3 1 4"),
        ("user2item", "user_id:token,item_id:token,rating:float,timestamp:float", "1 2 3"),
        ("user2item", "to_item,from_user", "2 1"),
        ("user2tag", "userId,movieId,tag,timestamp", "1 3"),
        ("a2b", "item,user", "2 1"),
        ("node2node", "subject,predicate,object", "1 3"),
        ("node2node", "head_id:token,relation_id:token,tail_id:token", "1 3"),
        ("node2node", ":END_ID(City),:START_ID(City),:TYPE", "2 1"),
        ("node2node", "x,y", "1 2"),
        ("user2user", "since,user_id,friend_id", "2 3"),
        ("user2user", "kind,user1,user2", "2 3"),
        ("user2item", ",0,1", "2 3"),
    ],
)
def test_names_choose_the_columns(relation, header, edge):
    row = ",".join(map(str, range(1, header.count(",") + 2)))
    assert read(write("t.csv", f"{header}\n{row}\n{row}\n"), relation) == [edge] * 2


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("foo,bar\n1,2\n3,4\n", "1 2"),
        ("user,page,no: #1\n1,2,3\n3,4,5\n", "1 2"),
        ("event_id,user_id,track_id,artist_id\n1,2,3,4\n", "2 3"),
        ("user,item,rating,count\n1,2,3,4\n", "1 2 3"),
        ("user,item,clicked,converted\n1,2,0,0\n3,4,1,0\n", "3 4"),
        ("who,what,how,clicked\n1,2,3,0\n3,4,5,1\n", "3 4"),
        ("".join(f"{n},{n % 7},{100 + n % 5}\n" for n in range(30)), "0 100"),
        ("".join(f"{n},{n % 7},{n % 5}.0\n" for n in range(30)), "0 0"),
        ("".join(f"{n * 77 % 300},{n % 7},{100 + n % 5}\n" for n in range(300)), "0 100"),
        ("".join(f"{3 * n},u{n % 7},i{n % 5}\n" for n in range(30)), "u0 i0"),
        ("".join(f"{n % 9 + 50}\t{'ab'[n % 2]}\t{60 + n}\n" for n in range(30)), "50 60"),
        ("".join(f"{n % 9 + 50}\t{n % 3}\t{60 + n}\n" for n in range(30)), "50 60"),
        ("".join(f"e{n}\t{'ab'[n % 2]}\tf{n}\n" for n in range(30)), "e0 f0"),
    ],
    ids=lambda value: value[:25],
)
def test_a_refusal_gives_lines_that_can_be_pasted(content, first):
    assert read_as_advised(write("t.csv", content))[0] == first


def test_shuffled_play_counts_are_not_taken_for_row_numbers():
    rows = "".join(f"{n * 77 % 300}\t{n % 70}\t{n % 50}\n" for n in range(400))
    assert read(write("t.tsv", rows))[1] == "77 1 1"


def test_with_several_relations_the_line_names_its_own():
    config = config_of(etype2files={"a2c": write("t.csv", "x,y\n1,2\n"), "c2d": "t.csv"})
    with pytest.raises(UserError, match=r"'1' \| '2'\n.*\n  columns: \{a2c: \[x, y\]\}"):
        rows_of(edge_source("t.csv", config, "a2c"))


@pytest.mark.parametrize("values", [[0, 1, 0], [False, True, False], ["no", "yes", "no"]])
def test_an_outcome_keeps_only_the_positive_rows(table, values):
    columns = {"user": [1, 2, 3], "item": [4, 5, 6], "position": [1, 2, 3]}
    assert read(table(**columns, is_clicked=values)) == ["2 5"]
    assert len(read(table(**columns, is_mobile=values))) == 3


def test_the_config_decides_about_an_outcome(caplog):
    path = write("t.csv", "user,item,label\n1,2,0\n3,4,1\n")
    assert read(path, where={"user2item": "label=0"}) == ["1 2"]
    assert len(read(path, columns=["user", "item"])) == 2
    assert "add `where: label>0`" in caplog.text


def test_guests_and_returns_are_left_out_and_counted(table, caplog):
    caplog.set_level(logging.INFO)
    path = table(item=list("abcde"), qty=[1, 2, -3, -1, 5], user=[7, None, 8, None, 9])
    source = source_of(path)
    for _ in range(2):
        assert rows_of(source) == ["7 a 1", "9 e 5"] and source.left_out == 3
    said = "left out 3 of 5 rows: 2 with an empty id and 1 with a negative weight"
    assert caplog.text.count(said) == 1


@pytest.mark.parametrize("line", ["1\t2", "1\t2\t", "1\t2\t-inf", "1\t2\tnan", "1\t2\t-1,234"])
def test_a_damaged_line_is_still_an_error(line):
    with pytest.raises(UserError, match="line 4"):
        read(write("t.tsv", "5\t6\t1\n" * 3 + line))


@pytest.mark.parametrize(
    ("where", "users"),
    [
        ("stars>=4", "bc"),
        ("stars = 10", "c"),
        ("stars != 4 and kind==buy", "c"),
        ("kind!=buy", "ad"),
        ("kind=view, like; share", "a"),
        ("stars<10, stars>3.5", "b"),
        ("on>2024-01-09", "bc"),
        ("big=9007199254740993", "b"),
    ],
)
def test_where_compares_numbers_dates_and_text(table, where, users):
    path = table(
        user=list("abcd"),
        item=[1] * 4,
        stars=[3.5, 4, 10, None],
        kind=["view, like; share", "buy", "buy", "x"],
        on=["2024-1-9", "2024-01-10", "2024-01-09T00:00:01", None],
        big=[2**53 + n for n in range(4)],
    )
    rows = read(path, columns=["user", "item"], where={"user2item": where})
    assert "".join(row[0] for row in rows) == users


def test_what_cannot_be_compared_is_refused(table):
    path = table(user=[1], item=[2], on=["2024-01-31"])
    for where, message in {
        "on>20240101": "cannot be compared",
        "on>soon": "order of text",
        "user=1 or user=2": "has an `or`",
        "user=>1": "not a condition",
    }.items():
        with pytest.raises(UserError, match=message):
            read(path, where={"user2item": where})


SIGNS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}
numbers = st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False, allow_infinity=False)


@given(numbers, st.sampled_from(list(SIGNS)), numbers)
def test_numbers_compare_as_they_do_in_python(left, sign, right):
    assert Condition("x", sign, repr(right)).comparison.holds(repr(left)) == SIGNS[sign](
        left, right
    )


@given(st.lists(st.sampled_from([*"a=<,;' ", " and ", " or "]), min_size=1).map("".join))
def test_a_condition_survives_being_written_out(value):
    conditions = (Condition("x", "=", value), Condition("y", "!=", value))
    assert parse_where(" and ".join(map(str, conditions))) == conditions


@pytest.mark.parametrize(
    ("written", "ids"),
    [
        ("1304.0 1304 -5.00 0.0 0E-10 nan", "1304 1304 -5 0 0 nan"),
        ("1.304000000000000000e+03 1e+05 1.234567E7", "1304 100000 12345670"),
        ("7 007 7.0", "7 007 7.0"),
        ("250.0 250.1", "250.0 250.1"),
        ("12e45 3.0", "12e45 3.0"),
    ],
)
def test_whole_floats_are_integers_in_a_column_of_whole_numbers(written, ids):
    rows = read(write("t.tsv", "".join(f"u1\t{one}\n" for one in written.split())))
    assert [row.split()[1] for row in rows] == ids.split()


def test_the_start_of_a_file_decides_for_all_its_floats(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 30)
    assert set(read(write("t.tsv", "5\t0.5\n" * 20 + "5.0\t1.0\n" * 20))) == {"5 0.5", "5 1.0"}
    assert list(canonical_ids(Ids.of(["5.0", "x", "1e+30"]))) == ["5", "x", "1e+30"]


def test_floats_that_have_lost_digits_are_refused(table):
    for path in (
        table(user=[1.0, 2.0**53], item=[1, 2]),
        write("sheet.csv", "1,2\n1.23457E+11,2\n"),
    ):
        with pytest.raises(UserError, match=r"lost digits.*Int64"):
            read(path)


def test_held_out_and_new_pairs_need_not_have_the_columns_of_their_relation():
    config = config_of(
        etype2files={"user2item": write("log.csv", "kind,what,who\nbuy,1,2.0\n")},
        columns=["who", "what"],
        where={"user2item": "kind=buy"},
        eval={"test": "test.tsv"},
    )
    for content in (
        "2.0\t3\n",
        "item,user,kind\n3,2,buy\n4,2,view\n",
        "who,kind,what\n2,buy,3\n2,view,4\n",
    ):
        write("test.tsv", content)
        assert rows_of(held_out_source(config, Relation.parse("user2item"))) == ["2 3"]
        assert rows_of(later_source("test.tsv", config, "user2item")) == ["2 3"]


@pytest.mark.parametrize(
    ("what", "content"),
    [
        ("label", "7\ta\n8.0\tb\n9\t\n"),
        ("label", ",id,label\n0,7,a\n1,8,b\n"),
        ("label", ",0,1\n0,7,a\n1,8,b\n"),
        ("label", ",class\n7,a\n8,b\n"),
        ("label", "user_id,age,label\n7,30,a\n8,40,b\n"),
        ("label", "label,node\na,7\nb,8\n"),
        ("name", "genres,movieId,title\nx,7,a\ny,8,b\n"),
        ("name", "product_name,product_id,aisle_id\na,7,1\nb,8,1\n"),
        ("name", "7::a::x|y\n8::b::z\n"),
    ],
)
def test_labels_and_names_follow_the_same_rules(what, content):
    assert list(map(list, two_columns(write("t", content), "utf-8", what, what))) == [
        ["7", "8"],
        ["a", "b"],
    ]


@pytest.mark.parametrize("content", ["user_id,age,job\n7,30,a\n", "0,7,a\n1,8,b\n2,9,a\n"])
def test_unclear_labels_are_refused(content):
    with pytest.raises(UserError, match="name those two columns `id` and `label`"):
        two_columns(write("t", content), "utf-8", "labels", "label")


def test_a_node_file_s_row_numbers_are_not_its_ids():
    def nodes(content):
        rows = rows_of(feature_source(write("t.csv", content), "user", config_of()))
        return [row.split()[0] for row in rows]

    assert nodes(",type,node\n0,user,7.0\n1,item,8\n") == ["7"]
    with pytest.raises(UserError, match="which column holds the ids"):
        nodes("0,user,7\n1,user,8\n2,user,9\n")


def test_a_header_may_name_one_type():
    for header in ("source target w", "user1 user2", "userID friendID", "from_user to_user"):
        assert names_one_type(header.split())
    for header in ("user item", "from_user to_item", "a b", "user item source target"):
        assert not names_one_type(header.split())
