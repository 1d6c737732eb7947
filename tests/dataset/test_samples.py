"""What a dataset does as it is read: time steps, filters, sidecars, functions, pictures and sparse rows."""

import copy
import io

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import shardmill as sm
from shardmill import preprocessors
from shardmill.dataset.fetching import RowFetcher
from support import convert, write_h5, write_numbered
from support.frames import convert_frame
from support.stored import ROWS, assert_same, indexed, store_columns


@pytest.mark.parametrize(
    ("times", "step"),
    [
        (np.datetime64("2020-01-31T12") + np.array([0, 6, 12, 18, 30, 36, 42]).astype("m8[h]"), "6h"),
        (np.datetime64("2020-01-31") + np.array([0, 1, 2, 3, 5, 6, 7]), pd.Timedelta(days=1)),
        ((np.datetime64("2019-11") + np.array([0, 1, 2, 3, 5, 6, 7])).astype("M8[s]"), "1M"),
        (np.array([0, 1, 2, 3, 5, 6, 7], "f4") / 30, 1 / 30),
        (np.array([250, 251, 252, 253, 0, 1, 2], "u1"), 1),
    ],
)
def test_windows_cross_sources_but_no_gap_in_time(tmp_path, times, step):
    times = times.astype("M8[s]") if times.dtype == "M8[h]" else times
    ds = store_columns(tmp_path, {"n": np.arange(7), "time": times}, [[2], [1, 3], [1]])
    windows = ds.windows([-1, 0, 1], by=None, on="time", step=step)
    assert windows["n"].tolist() == [[0, 1, 2], [1, 2, 3], [4, 5, 6]]
    assert windows["_source"].tolist() == ["f0", "f1", "f1"]


def test_windows_read_only_the_rows_that_each_column_needs(stored, monkeypatch):
    asked, read = {}, RowFetcher.numpy

    def noting(self, rows, columns):
        asked.update({name: list(rows) for name in columns})
        return read(self, rows, columns)

    windows = stored["arrow"].select(["n", "image", "iq"]).windows({"image": [-1, 0], "iq": 4}, pad="edge")
    monkeypatch.setattr(RowFetcher, "numpy", noting)
    window = windows[13]
    assert asked == {"n": [13], "image": [12, 13], "iq": [13, 14, 14, 14]}
    assert list(window) == windows.columns == ["n", "image", "iq", "image.is_pad", "iq.is_pad"]
    assert windows["iq.is_pad"][13].tolist() == [False, False, True, True]


def test_a_filter_keeps_the_rows_that_numpy_does(ds, expected):
    order = np.random.default_rng(0).permutation(ROWS)
    mask = (expected["gaps"] > 0).filled(False) & (expected["image"].max((1, 2, 3)) > 240)
    found = ds.select("n").subset(order).filter("gaps > 0 and image.max() > 240")
    assert found["n"].tolist() == order[mask[order]].tolist()
    assert ds.subset([27, 3, 16, 26]).filter("row_index() < 2 and _source == 'f2'")["n"].tolist() == [27, 26]
    assert ds.filter(sm.col("n") % 20 < 3).windows(3)["n"].tolist() == [[0, 1, 2], [20, 21, 22]]


@pytest.mark.parametrize("encoding", ["lists", "parquet"])
def test_a_sidecar_reads_as_if_its_columns_were_stored(stored, expected, ds, encoding):
    order, names = np.random.default_rng(0).permutation(ROWS), ["image", "hits", "mode"]
    both = ds.select(["n", "iq", "_source"]).zip(stored[encoding].select(names).subset(order))
    wanted = {name: expected[name][order if name in names else slice(None)] for name in both.columns}
    assert both.columns == ["n", "iq", *names, "_source"]
    assert_same(copy.deepcopy(both)[:], wanted)
    assert_same(both[9], indexed(wanted, 9))
    for batch in both.batches(7, shuffle=True):
        assert_same(batch, indexed(wanted, batch["n"]))
    assert_same(both.windows(2)[0]["image"], wanted["image"][:2])
    assert both.to_arrow()["mode"].to_pylist() == wanted["mode"].tolist()
    assert both.filter("mode == 'on'")["n"].tolist() == np.flatnonzero(order % 2).tolist()
    assert both.select("image").summary()["image"]["mean"] == pytest.approx(expected["image"].mean())


def test_a_zip_can_be_saved(stored, tmp_path):
    both = stored["arrow"].select(["n", "_source"]).zip(stored["parquet"].select(["n", "iq"]), suffix="2")
    for number, view in enumerate(
        [both.subset([30, 2, 17]), both.select(["n2", "_source"]), both.subset(slice(5, 9))]
    ):
        assert_same(convert_frame(sm.read(view), tmp_path / str(number))[:], view[:])


def test_zip_checks_lengths_and_shared_columns(numbered):
    some = numbered.subset([5, 2, 9])
    assert some.zip(some).columns == ["n", "_source"]
    assert some.zip(numbered.subset([0, 1, 2]), suffix="2").subset([2, 0])["n2"].tolist() == [2, 0]
    with pytest.raises(sm.UsageError, match="has 5 where its partner has 0"):
        some.zip(numbered.subset([0, 1, 2]))
    with pytest.raises(sm.UsageError, match="3 rows and the second 40"):
        some.zip(numbered)


def noisy(batch, rng):
    batch["n"] *= 2
    return {"noise": rng.random(len(batch["n"]))}


def test_a_function_s_generator_follows_from_the_seed_the_epoch_and_the_batch(numbered):
    def noise(**options):
        return [batch["noise"].tolist() for batch in numbered.map(noisy).batches(10, **{"seed": 1} | options)]

    assert noise() == noise(prefetch=0, columns=["noise"])
    assert noise(start=2) == noise()[2:]
    assert len({str(each) for each in noise() + noise(epoch=1) + noise(seed=2)}) == 12
    mapped = numbered.map(noisy)
    assert (mapped.columns, mapped[3]["n"]) == (["n", "_source", "noise"], 6)
    assert mapped.with_format("torch", dtype={"noise": "float32"})["noise"].numpy().dtype == "f4"


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda ds: ds.map(lambda batch, rng: None)[0], "returned NoneType"),
        (lambda ds: ds.map(lambda batch, rng: {"m": 3})[:2], r"'m' with the shape \(\) for 2 rows"),
        (lambda ds: ds.map(lambda batch: batch), "two arguments"),
        (lambda ds: ds.with_format(dtype={"n": "bfloat16"}), "not a dtype that NumPy has"),
        (lambda ds: ds.with_format(pad="edge"), "True, False or a number"),
        (lambda ds: ds.split("half"), "fractions must be"),
        (lambda ds: ds.summary(axis="x"), "axis must be"),
        (lambda ds: ds.with_format(dense=True), "names of columns"),
        (lambda ds: ds.map(noisy).windows(2), "cannot follow map"),
        (lambda ds: ds.map(noisy).to_arrow(), "cannot follow map"),
        (lambda ds: sm.read(ds.map(noisy)), "cannot follow map"),
        (lambda ds: ds.map(noisy).with_format("pandas"), "use numpy or torch"),
        (lambda ds: ds.windows({"n": 2}).with_format("arrow"), "use numpy or torch"),
        (lambda ds: ds.windows(16), "the longest run has 15"),
        (lambda ds: ds.subset([0, 1, 1, 2]).windows(2, pad="edge"), "each row at most once"),
        (lambda ds: ds.subset([1, 1]).zip(ds.subset([0, 1]), suffix="2"), "two partners"),
        (lambda ds: ds.filter("n + 1"), "needs true or false"),
        (lambda ds: ds.filter(ds["n"] > 3), "give a mask to subset"),
        (lambda ds: ds.patches("n", 2), "no axis to cut along"),
        (lambda ds: ds.with_format(decode=["image"]), "decode takes bytes"),
        (lambda ds: ds.with_format(decode=["name"])[0], "'name' is not a picture"),
        (lambda ds: ds.with_format(dense=["event"]), "dense takes sparse rows"),
        (lambda ds: ds.split(0.5, by="_source", stratify="mode"), "agree in '_source' but not in 'mode'"),
    ],
)
def test_a_mistake_is_named(stored, use, message):
    with pytest.raises(sm.UsageError, match=message):
        use(stored["arrow"])


def test_a_fitted_preprocessor_applies_to_batches_and_to_the_steps_of_windows(tmp_path):
    x, names = np.random.default_rng(0).random((12, 3, 2)), np.array(["b", "a", "c"] * 4)
    ds = sm.write({"x": x, "name": names}, tmp_path)
    chain = preprocessors.Chain(
        [preprocessors.StandardScaler("x", axis=0), preprocessors.LabelEncoder("name")]
    )
    chain.fit(ds)
    scaled = (x - x.mean((0, 2), keepdims=True)) / x.std((0, 2), keepdims=True)
    for batch in (chain.transform(ds[:]), chain.transform(ds.with_format("torch")[:]), ds.map(chain)[:]):
        assert np.allclose(batch["x"].tolist(), scaled, atol=1e-5)
        assert batch["name"].tolist() == [1, 0, 2] * 4
    window = ds.windows({"x": 3}).map(chain)[4]
    assert np.allclose(window["x"], scaled[4:7], atol=1e-5)
    assert window["name"] == 0


def encoded(pixels, format):
    Image.fromarray(pixels).save(stream := io.BytesIO(), format)
    return stream.getvalue()


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_pictures_are_decoded_as_pillow_decodes_them(tmp_path, out, format):
    files = [
        encoded(each, format)
        for each in np.random.default_rng(0).integers(256, size=(5, 8, 6, 3), dtype="u1")
    ]
    pixels = np.array([Image.open(io.BytesIO(file)) for file in files])
    padded = np.array([np.frombuffer(file.ljust(2000, b"\0"), "u1") for file in files])
    ds = convert(write_h5(tmp_path / "a.h5", {"cam": padded}), out).with_format(decode=["cam"])
    assert_same(ds["cam"], pixels)
    assert_same(ds.windows([-1, 0])[2]["cam"], pixels[2:4])
    assert_same(next(sm.read(tmp_path / "a.h5").batches(5, decode="cam"))["cam"], pixels)

    mixed = sm.write({"cam": [files[0], None, encoded(pixels[0, :4], format)]}, tmp_path / "mixed")
    assert [np.shape(row) for row in mixed.with_format(decode="cam")["cam"]] == [(8, 6, 3), (), (4, 6, 3)]
    batch = next(mixed.batches(3, decode="cam", pad=True))
    assert (batch["cam"].shape, batch["cam.shape"][2].tolist()) == ((3, 8, 6, 3), [4, 6, 3])


def test_decoding_in_threads_leaves_pillow_s_settings_as_they_were(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 12345)
    file = encoded(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype="u1"), "WEBP")
    for _ in sm.write({"cam": [file] * 400}, tmp_path).batches(20, decode="cam"):
        pass
    assert Image.MAX_IMAGE_PIXELS == 12345


def test_sparse_rows_are_made_dense_as_scipy_makes_them(tmp_path, out):
    matrix = scipy.sparse.csr_array(([1, 2, 3, 4], [0, 3, 3, 1], [0, 3, 3, 4]), (3, 6), "f4")
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix)
    ds = convert(tmp_path / "a.npz", out)
    assert_same(ds.with_format(dense=["matrix"])["matrix"], matrix.toarray())
    assert_same(ds.with_format(dense={"matrix": 4})[2]["matrix"], matrix.toarray()[2, :4])
    with pytest.raises(sm.UsageError, match="outside the width of 3"):
        ds.with_format(dense={"matrix": 3})[0]


@given(
    st.sampled_from([[0.5], [0.8, 0.1], [0.25, 0.25, 0.5]]),
    st.integers(0, 99),
    st.sampled_from(["flag", "_source"]),
)
def test_a_stratified_split_divides_each_value_in_the_same_fractions(
    stored, expected, fractions, seed, column
):
    pieces = stored["arrow"].split(fractions, seed=seed, stratify=column)
    assert sorted(n for piece in pieces for n in piece["n"]) == list(range(ROWS))
    for piece, share in zip(pieces, fractions, strict=False):
        assert len(piece) == round(share * ROWS)
        for value in set(expected[column]):
            assert abs((piece[column] == value).sum() - share * (expected[column] == value).sum()) < 1.6


def test_a_stratified_split_can_keep_groups_together(tmp_path, out):
    frame = sm.read(write_numbered(tmp_path / "in", [2] * 8), set="kind = n // 8")
    for piece in frame.convert(out, progress=False).split(0.5, by="_source", stratify="kind"):
        assert (np.bincount(piece["kind"]).tolist(), len(piece.sources)) == ([4, 4], 4)


def test_a_sidecars_ragged_rows_count_at_their_own_size(tmp_path):
    main = sm.write({"n": np.arange(100)}, tmp_path / "main")
    sounds = sm.write([{"sound": np.zeros(100_000 + n, "u1")} for n in range(100)], tmp_path / "side")
    assert main.zip(sounds)._samples_in(1_000_000) <= 10
