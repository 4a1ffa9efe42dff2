"""Text as people save it, and the choice of columns."""

import logging
import resource
from collections import Counter
from pathlib import Path

import pytest
from graphs import edges_of, weighted_edges
from harness import config_of, shardwalk, write_config

from shardwalk.data import blocks
from shardwalk.errors import UserError
from shardwalk.graph.connect import open_local_graph

EDGES = [("u1", "10", 1.0), ("u2", "11", 1.0), ("u1", "12", 1.0)]
WEIGHTED = [("u1", "10", 1.5), ("u2", "11", 2.0), ("u1", "12", 1200.5)]
ROWS = "u1,10\nu2,11\nu1,12\n"


def load(content, **settings):
    Path("edges.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return open_local_graph(config_of(**{"etype2files": {"user2item": "edges.csv"}} | settings))


def assert_holds(graph, edges):
    found = sorted(weighted_edges(graph))
    assert [edge[:2] for edge in found] == [edge[:2] for edge in sorted(edges)]
    assert [edge[2] for edge in found] == pytest.approx([e[2] for e in sorted(edges)], rel=1e-4)


@pytest.mark.parametrize(
    "content",
    [
        *(
            ROWS.replace(",", mark)
            for mark in ("\t", ";", " ", "\x01", "|", "::", ", ", " \t ", "   ")
        ),
        *(ROWS.replace("\n", end) for end in ("\r\n", "\r", ",\n", ",,\n", "\n\n", "\n \n,,\n")),
        "\ufeff" + ROWS,
        ROWS.rstrip(),
        ROWS + "(3 rows)\n",
        '"u1","10"\n"u2", "11"\n"u1" ,"12"',
        *(f"{names}\n{ROWS}" for names in ("user,item", "SRC, DST", "#uid,iid", "用户,商品")),
        "customer,product\n" + ROWS,
        "Clicks of May\n\nuser,item\n" + ROWS,
        "Report,Clicks\nExported,2024-05-01\nRows,3\n\ncustomer,product\n" + ROWS,
        "sep=,\nuser,item\n" + ROWS,
        "# Nodes: 5, Edges: 3\n# FromNodeId,ToNodeId\n#\n#made by hand\n" + ROWS,
        "% bip unweighted\n% 3\n" + ROWS.replace(",", " "),
        "% a remark, of some length\n" * 300 + ROWS,
        "# a remark\n" * 300 + ROWS + "# the end, at last\n",
        "\ufeffuser,item\nu1,10\n\ufeffuser,item\nu2,11\nu1,12\n",
        "itemId,User ID\n10,u1\n11,u2\n12,u1\n",
        ",customer,product\n0,u1,10\n1,u2,11\n2,u1,12\n",
        "event_id,user_id,item_id,shop_id\n7,u1,10,1\n8,u2,11,1\n9,u1,12,2\n",
        "user,item,tags\nu1,10,a;b\nu2,11,c;d;e\nu1,12,f;g\n",
        "user,item,shop_id\nu1,10,4\nu2,11,5\nu1,12,6\n",
        'user,item,note\nu1,10,"two\nlines, ""quoted"""\nu2,11,\nu1,12,"Spark\'s \\"way\\""\n',
    ],
)
def test_each_spelling_gives_the_same_edges(content):
    assert_holds(load(content), EDGES)


@pytest.mark.parametrize(
    "content",
    [
        "u1\t10\t1.5\nu2\t11\t+2\nu1\t12\t1.2005E+03\n",
        "u1;10;1,5\nu2;11;2\nu1;12;1200,500\n",
        "weight,item,user\n1.5,10,u1\n2,11,u2\n1200.5,12,u1\n",
        "user,b,plays\nu1,10,1.5\nu2,11,2\nu1,12,1200.5\n",
        "src,dst,weight,note\nu1,10,1.5,x\nu2,11,2,y\nu1,12,1200.5,z\n",
        "u1 10 1.5 881250949\nu2 11 2 891717742\nu1 12 1200.5 878887116\n",
    ],
)
def test_each_spelling_gives_the_same_weights(content):
    assert_holds(load(content), WEIGHTED)


@pytest.mark.parametrize(
    ("content", "edges"),
    [
        ('1,"a;b"\n2,"c;d"\n', [("1", "a;b"), ("2", "c;d")]),
        ("#python\tp1\n#rust\tp2\n", [("#python", "p1"), ("#rust", "p2")]),
        ("alice,bob\ncarol,dave\n", [("alice", "bob"), ("carol", "dave")]),
        ("NA,null\n1,2\n3,4\n", [("NA", "null"), ("1", "2"), ("3", "4")]),
        ("u1,B00X\nu2,5\nu3,6\n", [("u1", "B00X"), ("u2", "5"), ("u3", "6")]),
        ('"a, b"," c "\n"say ""x""",5" disk\n', [("a, b", " c "), ('say "x"', '5" disk')]),
        ('"Al" Y\t"open\nNew York\ta,b;c\n', [('"Al" Y', '"open'), ("New York", "a,b;c")]),
        ("std::map,std::set\nab::cd,::ef\n", [("std::map", "std::set"), ("ab::cd", "::ef")]),
        ('1::"Up" 2: More, More\n2::Heat\n', [("1", '"Up" 2: More, More'), ("2", "Heat")]),
        ('"a"\x01b c\n', [('"a"', "b c")]),
    ],
)
def test_text_that_is_an_id_stays_one(content, edges):
    assert edges_of(load(content)) == Counter(edges)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("Clicks of May\n" + ROWS, {}, "line 1: expected two ids .* if it is a title"),
        (ROWS + "u3\t13\n", {}, "line 4: expected two ids separated by commas"),
        ("1::2\n3::4\n5:6\n7::8\n", {}, "line 3: expected two ids separated by `::`"),
        ('user,item,note\nu1,1,"a\nb"\nu2,2\n', {}, "line 4: expected 3 fields"),
        (ROWS + '"u3,13\n' + ROWS, {}, "line 4: a quote does not close"),
        ("1;2;5\n1;3;1,234\n", {}, "line 2: the weight .* no thousands mark"),
        ("1 2 0,5\n3 4 1,5\n", {}, "by commas or by spaces. Set `separator`"),
        ("a;b,c\nd;e,f\n", {}, "by semicolons or by commas. Set `separator`"),
        ("1,2,click\n3,4,buy\n", {}, "column 3 holds text such as 'click'.*columns: .1, 2."),
        ("1,2,3,4\n5,6,7,8\n", {}, "it has 4 columns and no header"),
        ("user,item\n", {}, "there is no edge"),
        ("user,item\n" + ROWS, {"columns": ["usr", "item"]}, "'usr'.*Did you mean user"),
        (ROWS, {"columns": ["user", "item"]}, "none of its lines is a header"),
        (ROWS, {"columns": [0, 1]}, "Columns count from 1"),
        (
            ROWS,
            {"where": {"user2item": "1=u9"}, "columns": [1, 2]},
            "where '1=u9': there is no edge",
        ),
        (ROWS.encode("utf-16"), {}, "not utf-8 text. Set the `encoding` key"),
        (ROWS.encode("utf-16-le"), {}, "not utf-8 text. Set the `encoding` key"),
        ("é,1\n".encode("cp1252"), {}, "not utf-8 text. Set the `encoding` key"),
        (ROWS + "x" * 16_385 + ",1\n", {}, "line 4: an id is longer than 16,384 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_wrong_or_unclear_is_named(content, settings, message):
    with pytest.raises(UserError, match=rf"(?s)edges\.csv.*{message}"):
        load(content, **settings)


@pytest.mark.parametrize(
    "time",
    [
        "1715000000",
        "1715000000123",
        "1715000000.5",
        "20240501",
        "2024-05-01 10:00:00",
        "5/1/24",
        "45413",
    ],
)
def test_a_time_is_no_weight_and_the_log_says_so(time, caplog):
    caplog.set_level(logging.INFO)
    assert_holds(load(ROWS.replace("\n", f",{time}\n")), EDGES)
    assert "no weight, time column 3" in caplog.text


def test_the_config_overrules_each_guess(caplog):
    timed = load("1,2,1715000000\n", columns=[1, 2, 3])
    assert_holds(timed, [("1", "2", 1715000000)])
    assert ("cat", "dog") in edges_of(load("cat,dog\n1,2\n", header=False))
    assert edges_of(load("user,whom\ncat,dog\n", header=True)) == {("cat", "dog"): 1}
    assert edges_of(load("a;b,c\n", separator=",")) == {("a;b", "c"): 1}
    assert_holds(load(ROWS.encode("utf-16"), encoding="utf-16"), EDGES)
    assert_holds(load("a,10,u1,\nb,11,u2,x\nc,12,u1,\n", columns=[3, 2]), EDGES)
    assert not caplog.text


def test_the_log_says_what_was_taken_and_what_is_doubtful(caplog):
    caplog.set_level(logging.INFO)
    graph = load("Title\nuser;what;w\n1.0;2;3\n4.0;5;6\n7.0;8;9\nTotal;15;18\n")
    assert "separator semicolon, header on line 2; source 'user', destination 'what'" in caplog.text
    assert caplog.text.count("line 2, 'user, what, w', is taken as a header") == 1
    assert "'Total;15;18', is a total and is passed over" in caplog.text
    assert edges_of(graph).keys() == {("1", "2"), ("4", "5"), ("7", "8")}
    assert ("total", "sum") in edges_of(load("cat,dog\ncow,hen\ntotal,sum\n"))
    load("user,item,seconds\n1,2,3\n")
    assert "'seconds' has no weight's name" in caplog.text
    assert "`columns: [user, item, seconds]` to weigh by it" in caplog.text


def test_an_event_table_is_split_into_relations(caplog):
    caplog.set_level(logging.INFO)
    graph = load(
        "ts,kind,who,what,n\n1,pv,u1,10,\n2,buy,u1,11,3\n3,cart,u2,12,\n4,pv,u2,10,\n",
        etype2files={"u2click2i": "edges.csv", "u2buy2i": "edges.csv"},
        columns={"u2click2i": ["who", "what"], "u2buy2i": ["WHO", 4, "n"]},
        where={"u2click2i": "kind=pv", "u2buy2i": "2 = buy"},
    )
    assert edges_of(graph, "u2click2i") == {("u1", "10"): 1, ("u2", "10"): 1}
    assert weighted_edges(graph, "u2buy2i") == [("u1", "11", 3)]
    assert "where 'kind=pv': took 2 of 4 rows" in caplog.text


@pytest.mark.parametrize("threads", [1, 4])
def test_bad_lines_are_counted_and_shown_up_to_the_limit(threads, caplog, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 200)
    content = "".join(f"{n}\n" if n % 100 == 0 else f"{n},{n}\n" for n in range(1, 801))
    assert load(content, max_bad_lines=8, threads=threads).summary.edges == 792
    assert "skipped 8 bad lines" in caplog.text
    assert all(f"line {n}00: expected two ids" in caplog.text for n in range(1, 6))
    with pytest.raises(UserError, match="more bad lines than max_bad_lines, which is 7"):
        load(content, max_bad_lines=7, threads=threads)


def test_a_block_may_end_anywhere(monkeypatch):
    content = "# remark\n" * 9 + "user,item,note\n" + "\n" * 99 + ROWS.replace("\n", ',"a\nb\n"\n')
    for size in range(30, len(content), 7):
        monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", size)
        assert_holds(load(content), EDGES)


@pytest.mark.parametrize(
    "nodes",
    [
        "user\tu1\nuser\tu9\ts 1:583,2:697\nitem\t99\n",
        '\ufeffAll nodes\r\n\r\ntype;id\r\n"user";"u9";\r\nitem;99',
        "u9 user\nu1 user\n99 item\n",
        "id,node_type\nu9,user\n99,item\n",
    ],
)
def test_a_node_file_is_read_like_an_edge_file(nodes):
    Path("nodes.txt").write_bytes(nodes.encode())
    graph = load(ROWS, ntype2files={"user": "nodes.txt", "item": "nodes.txt"})
    assert [(rows.count, rows.without_edges) for rows in graph.summary.types] == [(3, 1), (2, 1)]


@pytest.mark.parametrize("nodes", ["user\tu9\nitem\t99\n", "user,type\n9,user\n99,item\n"])
def test_a_type_s_only_node_is_told_from_a_header(nodes):
    Path("nodes.txt").write_text(nodes)
    graph = load(ROWS, ntype2files={"user": "nodes.txt", "item": "nodes.txt"})
    assert [rows.without_edges for rows in graph.summary.types] == [1, 1]


def test_a_type_that_its_node_file_never_names_is_refused():
    Path("nodes.txt").write_text("user\tu9\nItems\t99\n")
    with pytest.raises(UserError, match="no node of type item"):
        load(ROWS, ntype2files={"user": "nodes.txt", "item": "nodes.txt"})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("edges.tsv", "line 1: the line is longer than"),
        ("job.yaml", "larger than 1 MiB"),
        ("cluster.txt", "larger than 1 MiB"),
    ],
)
def test_a_huge_line_is_refused_with_little_memory_and_time(name, message):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    write_config(etype2files={"a2b": "edges.tsv"}, threads=1)
    with open(name, "wb") as file:
        file.write(b"x" * (2 << 20))
        file.truncate(8 << 30)
    flags = ["--ip_config", name] * (name == "cluster.txt")
    assert message in shardwalk("walk", "--conf", "job.yaml", *flags, code=2, preexec_fn=cap).stderr


@pytest.mark.parametrize("size", [700, 701, 702, 703, 1111])
def test_a_stray_quote_does_not_make_a_block_end_within_a_field(size, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", size)
    rows = 'u1,1,a 5" disk\nu2,2,"x\nu3,3,y\nz"\nu4,4,"Spark\\"s\nu5,5,way"\n'
    graph = load("user,item,note\n" + 300 * rows, columns=["user", "item"], separator="comma")
    assert edges_of(graph) == {("u1", "1"): 300, ("u2", "2"): 300, ("u4", "4"): 300}
