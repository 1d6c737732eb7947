import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill as sm
from shardmill.preprocessors import Chain, LabelEncoder, MinMaxScaler, OneHotEncoder, StandardScaler, load
from support import convert, verify, write_h5
from support.frames import as_lists, convert_frame, rows_of

IMAGES = np.random.default_rng(0).integers(0, [40, 130, 256], (12, 3, 4, 3), np.uint8)
LABELS = np.array(["dog", "cat", "ému"] * 4)


@pytest.fixture
def frame(tmp_path):
    for number, rows in enumerate([slice(5), slice(5, None)]):
        columns = {"image": IMAGES[rows], "label": LABELS[rows].tolist(), "time": 1.7e9 + np.arange(12)[rows]}
        write_h5(tmp_path / f"in/{number}.h5", columns | {"same": np.full(12, 0.1)[rows]})
    return sm.read(tmp_path / "in")


@pytest.mark.parametrize(
    ("axis", "others"), [(None, (0, 1, 2, 3)), (-1, (0, 1, 2)), (0, (0, 2, 3)), ((2, 0), (0, 2))]
)
def test_scalers_agree_with_numpy_over_all_files(frame, axis, others):
    mean, std, low, high = (
        reduce(IMAGES, others, keepdims=True) for reduce in (np.mean, np.std, np.min, np.max)
    )
    standard = StandardScaler("image", axis=axis).fit_transform(frame).head(12)["image"]
    assert standard.dtype == np.float32
    np.testing.assert_allclose(standard, (IMAGES - mean) / std, atol=1e-5)
    ranged = MinMaxScaler("image", axis=axis, feature_range=(-1, 1)).fit_transform(frame).head(12)["image"]
    np.testing.assert_allclose(ranged, (IMAGES - low) / (high - low) * 2 - 1, atol=1e-6)


def test_large_offsets_and_constant_columns_scale_soundly(frame):
    batch = StandardScaler(["time", "same"]).fit_transform(frame).head(12)
    np.testing.assert_allclose(batch["time"], (np.arange(12) - 5.5) / np.arange(12).std(), atol=1e-6)
    np.testing.assert_allclose(batch["same"], 0, atol=1e-7)


def test_nulls_and_ragged_rows_pass_through(tmp_path):
    pq.write_table(pa.table({"v": [[0.0, 4.0], None, [2.0]], "k": [7, None, 3]}), tmp_path / "a.parquet")
    frame = Chain([MinMaxScaler("v"), LabelEncoder("k")]).fit_transform(tmp_path / "a.parquet")
    assert as_lists(rows_of(frame, "v")) == [[0, 1], None, [0.5]]
    assert rows_of(frame, "k") == [1, None, 0]


def test_encoders_sort_the_classes_and_refuse_an_unseen_one(frame, out):
    encoder = LabelEncoder("label").fit(frame)
    assert encoder.classes == {"label": ["cat", "dog", "ému"]}
    assert rows_of(encoder.transform(frame), "label") == [1, 0, 2] * 4
    hot = OneHotEncoder("label", dtype=np.uint8).fit_transform(frame).head(2)["label"]
    assert (hot.tolist(), hot.dtype) == ([[0, 1, 0], [1, 0, 0]], np.uint8)
    with pytest.raises(sm.JobError, match="'ému' is none of the classes"):
        convert_frame(encoder.fit(frame[frame.label != "ému"]).transform(frame), out)


def test_a_saved_chain_fitted_on_a_dataset_transforms_the_same(frame, tmp_path, out):
    convert(tmp_path / "in", tmp_path / "train")
    chain = Chain([MinMaxScaler("image", axis=-1), StandardScaler("image"), OneHotEncoder("label")])
    chain.fit(tmp_path / "train").save(tmp_path / "chain.json")
    loaded = load(tmp_path / "chain.json")
    assert repr(loaded.transform(frame)) == repr(chain.transform(frame)) != repr(frame)
    dataset = convert_frame(loaded.transform(frame), out)
    assert (dataset["image"].mean(), dataset["image"].std()) == pytest.approx((0, 1), abs=1e-5)
    assert verify(out) == []


def test_mistakes_are_named(frame, tmp_path):
    with pytest.raises(sm.UsageError, match="call fit first"):
        StandardScaler("image").transform(frame)
    with pytest.raises(sm.UsageError, match="'label' has no finite number"):
        StandardScaler("label").fit(frame)
    with pytest.raises(sm.UsageError, match="did you mean 'image'"):
        StandardScaler("images").fit(frame)
    with pytest.raises(sm.UsageError, match="is not a saved preprocessor"):
        load(tmp_path / "in/0.h5")
