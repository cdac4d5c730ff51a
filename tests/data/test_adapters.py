"""Each benchmark's config on small files in its raw layout, against the rows it should give."""

import bz2
import gzip
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from xcrossnet_rec import UserError, load_config, prepare, synth, train
from xcrossnet_rec.cells import Tokens
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.scoring_input import read_parsed

CONFIGS = Path(__file__).parents[2] / "configs"
COPIES = 20  # enough to fill the splits, and to pass each minimum count


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    packer = {".bz2": bz2.compress, ".gz": gzip.compress}.get(path.suffix, bytes)
    path.write_bytes(packer(text.encode(encoding)))
    return path


def movielens(folder):
    write(folder / "users.dat", "1::F::1::10::48067\n2::M::56::16::07007-2\n")
    movies = (
        "10::Misérables, Les (1995)::Drama|Musical\n"
        '20::"2001" (1492): A Sequel (1968)::Action|Comedy|Crime|Drama|Sci-Fi|War\n'
    )
    write(folder / "movies.dat", movies, "latin-1")
    ratings = "1::10::5::978300760\n2::10::3::978300761\n2::20::2::978300762\n3::30::4::978300763\n"
    return {"data.train": write(folder / "ratings.dat", ratings * COPIES)}


def kdd12(folder):
    write(folder / "userid_profile.txt", "10\t2\t5\n9\t1\t3\n0\t1\t1\n")
    rows = (
        "0\t1\t14340390157469404125\t21\t31\t3\t2\t41\t51\t61\t71\t10\n"
        "3\t20\t4298118681424644510\t22\t32\t1\t1\t42\t52\t62\t72\t0\n"
        "1\t2\t4298118681424644510\t22\t32\t2\t1\t42\t52\t62\t72\t9\n"
    )
    return {"data.train": write(folder / "training.txt", rows * COPIES)}


def impression(bid, creative, time, agent, price, *counts, kind=1):
    cells = [bid, time, kind, "user", agent, "10.0.0.*", 216, 217, 2, "dom", "url", "null", "mm_1"]
    cells += [300, 250, "FirstView", 0, price, creative, 300, 50, "page", 1458, "10006,10110"]
    return "\t".join(map(str, [*cells, *counts])) + "\n"


def ipinyou(folder):
    thursday, sunday = 20130606000104008, 20131020235959999
    second = (
        impression("a", "c1", thursday, "Mozilla/4.0 (compatible; MSIE 8.0; Windows NT)", 0)
        + impression("a", "c2", thursday, '"Mozilla (Linux; Android) Chrome Safari', 10)
        + impression("b", "c1", thursday, "null", 11)
    )
    third = impression("d", "c1", sunday, "iPad; like Mac OS X Safari", 100)
    write(folder / "training2nd/imp.20130606.txt.bz2", second * COPIES)
    write(folder / "training3rd/imp.20131020.txt.bz2", third * COPIES)
    clicks = impression("a", "c1", thursday, "x", 0, kind=2)
    write(folder / "training2nd/clk.20130606.txt.bz2", clicks * 2)
    write(folder / "training3rd/clk.20131020.txt.bz2", impression("d", "c1", sunday, "", 0, kind=2))
    tests = impression("a", "c1", sunday, "Opera", 101, 0, 0)
    tests += impression("z", "c1", sunday, "Opera", 50, 2, 0)
    write(folder / "testing2nd/leaderboard.test.data.20130613_15.txt.bz2", tests)
    return {
        "data.train": f"{folder}/training[23]*/imp.*",
        "data.test": f"{folder}/testing[23]*/*.bz2",
    }


def kkbox(folder):
    songs = (
        "song_id,song_length,genre_ids,artist_name,composer,lyricist,language\n"
        's1=,247640,465|458|921|1609,周杰倫 (Jay Chou),"Weird Al,,3.0\n'
        "s2=,197328,,Earth| Wind & Fire,,,-1.0\n"
    )
    write(folder / "songs.csv", songs)
    write(folder / "song_extra_info.csv", 'song_id,name,isrc\ns1=,"12 inch,TWUM71200043\ns2=,B,\n')
    members = "msno,city,bd,gender,registered_via,registration_init_time,expiration_date\n"
    members += "m1,13,20,female,9,2011,2017\nm2,1,0,,7,2011,2017\nm3,5,61,male,3,2011,2017\n"
    write(folder / "members.csv", members)
    plays = "m1,s1=,explore,Explore,online-playlist,1\nm2,s2=,,,album,0\nm3,s9=,radio,Radio,,0\n"
    header = "msno,song_id,source_system_tab,source_screen_name,source_type,target\n"
    return {"data.train": write(folder / "train.csv", header + plays * COPIES)}


def kkbox_bars(folder):
    header = (
        "label,msno,song_id,source_system_tab,source_screen_name,source_type,genre_ids,"
        "artist_name,language,name,isrc,city,bd,gender,registered_via\n"
    )
    rows = (
        '1,m1,s1,a,b,c,4 5 6 7,7 8,3.0,"x, y",GBUM1,1,21,male,7\n0,m2,s2,a,b,c,,9,52,z,,1,96,,7\n'
    )
    return {"data.train": write(folder / "train.csv", header + rows * COPIES)}


def ipinyou_bars(folder):
    names = "weekday,hour,IP,region,city,adexchange,domain,slotid,slotwidth,slotheight"
    header = f"{names},slotvisibility,slotformat,creative,advertiser,useragent,slotprice,click\n"
    rows = "".join(",".join(map(str, [*range(n, n + 16), n])) + "\n" for n in (0, 1))
    path = write(folder / "train.csv", header + rows * COPIES)
    return {"data.train": path, "data.test": path}


def avazu(folder):
    header = (
        "id,click,hour,C1,banner_pos,site_id,site_domain,site_category,app_id,app_domain,"
        "app_category,device_id,device_ip,device_model,device_type,device_conn_type,"
        "C14,C15,C16,C17,C18,C19,C20,C21\n"
    )
    rest = ",1005,0,12e45678,b,c,d,e,f,g,h,i,1,2,15706,320,50,1722,0,35,-1,79\n"
    rows = f"10000169349117863715,0,14102100{rest}18446744073709551615,1,14102523{rest}"
    return {"data.train": write(folder / "train.gz", header + rows * COPIES)}


def criteo(folder):
    return {"data.train": synth(400, folder / "day_0.gz").path}


def criteo_bars(folder):
    names = ["Label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    rows = synth(400, folder / "raw").path.read_text().replace("\t", ",")
    return {"data.train": write(folder / "train.csv", ",".join(names) + "\n" + rows)}


# Each config's files, and its number of fields as published.
BENCHMARKS = {
    "avazu/data_bars": (avazu, 24),
    "avazu/data_fcn": (avazu, 24),
    "avazu/data_paper": (avazu, 24),
    "criteo/data_bars": (criteo_bars, 39),
    "criteo/data_fcn": (criteo, 39),
    "criteo/data_paper": (criteo, 39),
    "criteo/data_terabyte": (criteo, 39),
    "ipinyou/data_bars": (ipinyou_bars, 16),
    "ipinyou/data_fcn": (ipinyou, 16),
    "ipinyou/data_paper": (ipinyou, 16),
    "kdd12/data_fcn": (kdd12, 13),
    "kkbox/data_bars": (kkbox_bars, 13),
    "kkbox/data_fcn": (kkbox, 13),
    "ml1m/data_fcn": (movielens, 7),
}
SMALL_MODEL = {"model.embedding_dim": 4, "model.hidden": [16], "model.product_size": 8}


def configured(name, folder):
    files = BENCHMARKS[name][0](folder)
    return load_config(CONFIGS / f"{name}.yaml", files | {"data.cache": folder / "cache"})


def cleaned(config, source=None, labelled=True):
    """Plain lists by feature, with the labels, of the rows that a file gives."""
    row_parser = Encoder.load(prepare(config).encoder_path).row_parser(labelled=labelled)
    return parsed_by(row_parser, source or config.data.train)


def parsed_by(row_parser, source):
    table = {}
    for rows, _ in read_parsed(row_parser, source):
        for name, column in {**rows.columns, "label": rows.labels}.items():
            if isinstance(column, Tokens):
                cells = np.array(column.values.to_pylist(), object)[column.codes]
                lists = column.lengths is not None
                column = np.split(cells, np.cumsum(column.lengths))[:-1] if lists else cells
                column = [list(items) for items in column] if lists else column
            table.setdefault(name, []).extend(column if column is not None else ())
    return table


def first(table, rows, *names):
    return list(zip(*(table[name][:rows] for name in names), strict=True))


def test_every_protocol_is_tested():
    paths = CONFIGS.glob("*/data_*.yaml")
    assert {f"{path.parent.name}/{path.stem}" for path in paths} == set(BENCHMARKS)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_config_makes_the_published_fields(tmp_path, name):
    assert len(prepare(configured(name, tmp_path)).layout.fields) == BENCHMARKS[name][1]


@pytest.mark.parametrize("name", ["kdd12", "ipinyou", "kkbox", "ml1m"])
def test_each_adapter_trains(tmp_path, name):
    settings = {"train.max_steps": 30, "train.dense_lr": 0.02, "sharding.type": "none"}
    config = configured(f"{name}/data_fcn", tmp_path)
    assert train(config, tmp_path / "run", SMALL_MODEL | settings)["valid"]["auc"] > 0.9


def test_movielens(tmp_path):
    config = configured("ml1m/data_fcn", tmp_path)
    table = cleaned(config)
    assert len(table["label"]) == 3 * COPIES
    assert first(table, 3, "label", "user_id", "gender", "age", "occupation", "decade") == [
        (1, "1", "F", "1", "10", "1990"),
        (0, "2", "M", "56", "16", "1960"),
        (1, "3", "", "", "", ""),
    ]
    five = ["Action", "Comedy", "Crime", "Drama", "Sci-Fi"]
    assert table["genres"][:3] == [["Drama", "Musical"], five, []]
    assert len(cleaned(config, labelled=False)["user_id"]) == 4 * COPIES  # a 3 is still scored
    unrated = write(tmp_path / "new.csv", "movie_id,user_id\n20,1\n")
    assert first(cleaned(config, unrated, False), 1, "gender", "decade") == [("F", "1960")]


@pytest.mark.parametrize(
    ("name", "tables"),
    [
        ("kdd12", {"profiles": {"UserID": [9, 10], "Gender": [1, 2], "Age": [3, 5]}}),
        ("ipinyou", {"clicks": {"shown": ["a c1", "d c1"]}}),
    ],
)
def test_the_plain_side_tables_of_earlier_releases_give_the_same_rows(tmp_path, name, tables):
    config = configured(f"{name}/data_fcn", tmp_path)
    parser = Encoder.load(prepare(config).encoder_path).row_parser(labelled=True)
    earlier = replace(parser, side={key: pa.table(table) for key, table in tables.items()})
    assert parsed_by(earlier, config.data.train) == cleaned(config)


def test_kdd12(tmp_path):
    table = cleaned(configured("kdd12/data_fcn", tmp_path))
    assert first(table, 3, "label", "Impression", "DisplayURL", "Depth", "Gender", "Age") == [
        (0, 1, "14340390157469404125", 3, "2", "5"),
        (1, 20, "4298118681424644510", 1, "", ""),
        (1, 2, "4298118681424644510", 2, "1", "3"),
    ]


def test_ipinyou(tmp_path):
    config = configured("ipinyou/data_fcn", tmp_path)
    table, names = cleaned(config), ("label", "system_browser", "price_band", "timestamp")
    rows = first(table, None, *names)
    assert [*rows[:3], rows[-1]] == [
        (1, "windows_ie", "0", 1370476864.008),
        (0, "android_chrome", "1-10", 1370476864.008),
        (0, "other_other", "11-50", 1370476864.008),
        (1, "mac_safari", "51-100", 1382313599.999),
    ]
    assert first(cleaned(config, config.data.test), None, *names[:3]) == [
        (0, "other_opera", "101+"),
        (1, "other_opera", "11-50"),
    ]


def test_an_ipinyou_day_with_no_click_log_is_not_read_as_a_day_with_no_clicks(tmp_path):
    config = configured("ipinyou/data_fcn", tmp_path)
    (tmp_path / "training3rd/clk.20131020.txt.bz2").rename(tmp_path / "training3rd/clk.other.bz2")
    with pytest.raises(UserError, match=r"imp\.20131020\.txt\.bz2 has no clk\.\* file"):
        prepare(config)
    named = load_config(config, {"data.side_files.clicks": f"{tmp_path}/training*/clk.*"})
    assert cleaned(named)["label"][-1] == 1


def test_kkbox(tmp_path):
    table = cleaned(configured("kkbox/data_fcn", tmp_path))
    assert first(table, 3, "label", "language", "country", "age_band", "city", "genre_ids") == [
        (1, "3", "TW", "2", "13", ["465", "458", "921"]),
        (0, "-1", "", "", "1", []),
        (0, "", "", "7", "5", []),
    ]
    assert table["artist_name"][:2] == [["周杰倫 (Jay Chou)"], ["Earth", "Wind & Fire"]]


def test_kkbox_as_bars_holds_it(tmp_path):
    table = cleaned(configured("kkbox/data_bars", tmp_path))
    assert first(table, 2, "label", "country", "age_band", "genre_ids", "artist_name") == [
        (1, "GB", "3", ["4", "5", "6"], ["7", "8"]),
        (0, "", "", [], ["9"]),
    ]


def test_avazu(tmp_path):
    table = cleaned(configured("avazu/data_fcn", tmp_path))
    assert first(table, 2, "label", "hour", "site_id") == [
        (0, 1413849600, "12e45678"),
        (1, 1414278000, "12e45678"),
    ]


def test_the_papers_criteo_balances_every_split_and_corrects_nothing(tmp_path):
    days = {f"data.{split}": tmp_path / split for split in ("train", "test")}
    for seed, path in enumerate(days.values()):
        synth(3000, path, seed)
    prepared = prepare(CONFIGS / "criteo/data_paper.yaml", days | {"data.cache": tmp_path})
    for split in (prepared.splits["train"], prepared.splits["test"]):
        assert split.positives / split.rows == pytest.approx(0.5, abs=0.04)
    assert prepared.layout.logit_offset == 0


@pytest.mark.parametrize(
    ("name", "file", "text", "message"),
    [
        ("ml1m", "ratings.dat", "1::10::5::9\n1::10::yes::9\n", "line 2.*'rating yes'"),
        ("ml1m", "ratings.dat", "1::10::::9\n", "line 1.*'rating missing'"),
        ("ml1m", "users.dat", "1::F::1::1::1\n1::M::1::1::1\n", "different rows for user_id '1'"),
        ("ml1m", "users.dat", "", "users.dat holds no rows"),
        ("ml1m", "movies.dat", None, "data.side_files.movies"),
        ("kdd12", "training.txt", "-1" + "\t1" * 11, "line 1.*'Click -1'"),
        ("kdd12", "userid_profile.txt", "1\tM\t3\n", "should hold whole numbers"),
        (
            "ipinyou",
            "training2nd/imp.20130606",
            impression("a", "c", "", "", 0, kind=2),
            "logtype 2",
        ),
        ("kkbox", "members.csv", "msno,city\nm1,1\n", "no column 'bd'"),
    ],
)
def test_a_damaged_download_is_named(tmp_path, name, file, text, message):
    config = configured(f"{name}/data_fcn", tmp_path)
    (tmp_path / file).unlink() if text is None else write(tmp_path / file, text)
    with pytest.raises(UserError, match=message):
        prepare(config)


@pytest.mark.parametrize(
    ("name", "file", "rows", "floor"),
    [
        ("criteo", "criteo/train.txt", 37_527, 0.72),
        ("avazu", "avazu/train.csv", 9_999, 0.65),
        ("ml1m", "ml-1m/ratings.dat", None, 0.75),
    ],
)
def test_real_samples_train(tmp_path, real_data, name, file, rows, floor):
    if rows is None:
        lines = (real_data / file).read_text().splitlines()
        rows = sum(line.split("::")[2] != "3" for line in lines)
    settings = {"data.train": real_data / file, "data.cache": tmp_path, "train.batch_size": 256}
    settings |= {"train.dense_lr": 0.005, "train.table_lr": 0.2, "train.epochs": 2}
    metrics = train(CONFIGS / name / "data_fcn.yaml", tmp_path / "run", SMALL_MODEL | settings)
    assert metrics["test"]["rows"] == pytest.approx(rows / 10, abs=1)
    assert metrics["test"]["auc"] > floor
