"""Tables that have a row for each node: catalogues, and lists of ids."""

import numpy as np
import pandas as pd
import pytest
import yaml
from harness import config_of
from reading import write

from shardwalk.data.catalogue import read_catalogue
from shardwalk.data.sources import id_list
from shardwalk.errors import UserError
from shardwalk.ids import Ids

ROWS = range(40)
SHOP = {
    "title": [f"Thing number {n}, The" for n in ROWS],
    "sku": [None if n == 39 else float(n) for n in ROWS],
    "brand": [None if n % 4 == 0 else f"Brand {n % 3}" for n in ROWS],
    "shelf_id": [None if n == 1 else n % 5 for n in ROWS],
    "genres": ["Sci-Fi|Film Noir" if n % 2 else "Drama" for n in ROWS],
    "tags": [["red", "big"][: n % 3] for n in ROWS],
    "price": [f"${1000 + n:,}.50" for n in ROWS],
    "mass": [None if n == 0 else n / 2 for n in ROWS],
    "added": [f"{1 + n % 28:02}/01/1970" for n in ROWS],
    "名称": [f"红色的杯子{chr(0x4E00 + n)}" for n in ROWS],
    "image": [None if n == 2 else [n / 4, -1.0, 2.0] for n in ROWS],
    "other_id": [f"x{n}" for n in ROWS],
    "note": [None] * 40,
}


def catalogue(path, like=None, **settings):
    return read_catalogue(path, "item", config_of(features={"item": path}, **settings), like)


def written(columns, suffix="csv"):
    frame, path = pd.DataFrame(columns), f"items.{suffix}"
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, {"xlsx": "to_excel"}.get(suffix, f"to_{suffix}"))(path)
    return path


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", "xlsx"])
def test_each_column_is_taken_for_what_it_is(suffix):
    found = catalogue(written(SHOP, suffix))
    columns = {column.spec.name: column for column in found.columns}
    assert list(found.ids) == list(map(str, range(39))) and found.id_column == "sku"
    assert {name: column.spec.kind for name, column in columns.items()} == {
        **dict.fromkeys(["title", "名称"], "text"),
        **dict.fromkeys(["brand", "shelf_id"], "category"),
        **dict.fromkeys(["genres", "tags"], "categories"),
        **dict.fromkeys(["price", "mass"], "number"),
        "added": "date",
        "image": "vector",
    }
    assert found.skipped == {"other_id": "it is another id of each row", "note": "it is empty"}
    assert list(columns["shelf_id"].texts)[:3] == ["0", "", "2"]
    assert list(columns["genres"].texts)[:3] == ["Drama", "Sci-Fi", "Film Noir"]
    assert list(columns["tags"].texts)[:3] == ["red", "red", "big"]
    assert columns["tags"].counts[:3].tolist() == [0, 1, 2]
    assert columns["price"].numbers[1] == 1001.5 and columns["added"].numbers[1] == 86400
    np.testing.assert_equal(columns["mass"].numbers[:2], [np.nan, 0.5])
    np.testing.assert_equal(columns["image"].numbers[1:3], [[0.25, -1, 2], [np.nan] * 3])
    lines = found.describe(Ids.of(["0", "1", "2", "absent"]))
    assert "'brand' is a category, for 50% of the nodes" in lines


def test_feature_columns_chooses_the_columns_and_their_kinds():
    path = written({"ref": ["a", "b"], "year": [1999, 2000], "words": ["x y", "z"], "n": [1, 2]})
    with pytest.raises(UserError, match="which column holds the ids") as refusal:
        catalogue(path)
    line = yaml.safe_load(refusal.value.remedy.partition("add this to the config:")[2])
    assert len(catalogue(path, **line).columns) == 4 - (
        line["feature_columns"]["item"] == {"ref": "id"}
    )
    chosen = [{"ref": "id"}, {"year": "category", "words": "categories"}, "n"]
    found = catalogue(path, feature_columns={"item": chosen})
    assert [list(column.texts) for column in found.columns] == [["1999", "2000"], [*"xyz"], []]
    for wrong, message in [({"words": "number"}, "as a number"), ("yaer", "Did you mean year")]:
        with pytest.raises(UserError, match=message):
            catalogue(path, feature_columns={"item": [{"ref": "id"}, wrong]})


def test_the_last_value_of_a_repeated_id_counts(caplog):
    found = catalogue(write("t.csv", "id,color,size\n1,red,5\n2,tan,6\n1,blue,\n2,tan,6\n"))
    assert list(found.columns[0].texts) == ["blue", "tan"]
    assert found.columns[1].numbers.tolist() == [5, 6]
    assert "differ for 1 id, such as '1'" in caplog.text


def test_new_rows_are_read_like_the_old_ones():
    old = catalogue(written(SHOP, "parquet"))
    specs = [column.spec for column in old.columns]
    new = catalogue(write("new.csv", "added,sku,brand\n02/01/1970,77,5\n"), specs)
    assert [column.spec for column in new.columns] == specs and new.digest != old.digest
    present = {one.spec.name: one for one in new.columns if one.present.any()}
    assert present.keys() == {"added", "brand"} and present["added"].numbers == [86400]
    with pytest.raises(UserError, match="none of the columns"):
        catalogue(write("new.csv", "sku,colour\n77,red\n"), specs)


def test_parts_without_a_header_and_damaged_lines():
    write("t/kind=a/part", "1\t3 17 20\n2\t4\n")
    write("t/kind=b/part", "3\t17 5\n4\n")
    with pytest.raises(UserError, match="line 2: expected 2 fields"):
        catalogue("t")
    words, kind = catalogue("t", max_bad_lines=1).columns
    assert words.counts.tolist() == [3, 1, 2] and list(kind.texts) == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        ("7.0\n\n8\n", ["7", "8"]),
        ("item_id\r\n7\r\n", ["7"]),
        ("New York\nParis, Texas\nLos Angeles\n", ["New York", "Paris, Texas", "Los Angeles"]),
        ("stock,sku_id,left\n", []),
        ("left,product_id\n3,7\n0,\n", ["7"]),
        (",code\n0,7\n1,8\n", ["7", "8"]),
        ("", []),
    ],
)
def test_a_list_of_ids(content, ids):
    assert list(id_list(write("ids", content), "utf-8", "--only", "item")) == ids
