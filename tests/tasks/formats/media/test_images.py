import itertools
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageFile, ImageOps

import shardmill as sm
from shardmill.tasks.sinks.shard_rows import ShardRows
from support import convert, verify
from support.contract import ReaderContract
from support.media import check_cuts_fail, failure_of, notes_of


def noise(*shape, dtype="u1", top=None):
    return np.random.default_rng(shape).integers(0, top or np.iinfo(dtype).max, shape).astype(dtype)


def same(found, expected):
    assert_array_equal(found, expected, strict=True)


def only_image(path, out, **options):
    dataset = convert(path, out, **options)
    assert len(dataset) == 1
    assert verify(out) == []
    return dataset[0]["image"]


class TestPng(ReaderContract):
    reader, suffix, rows_in_a_file = "image", ".png", 1

    def write(self, path, numbers, height=20):
        pixels = noise(height, 30, 3)
        pixels[0, 0, 0] = numbers[0]
        Image.fromarray(pixels).save(path)

    def write_wider(self, path, numbers):
        self.write(path, numbers, 25)

    def numbers(self, dataset):
        return [int(image.flat[0]) for image in dataset["image"]]


class TestTiffStack(TestPng):
    suffix, rows_in_a_file, splits_files, rows_in_a_large_file = ".tif", 10, True, 100

    def write(self, path, numbers, height=8):
        tifffile.imwrite(path, np.array(numbers, "u2")[:, None, None] + np.zeros((height, 9), "u2"))


@pytest.mark.parametrize(
    "name",
    [
        "RGB.png",
        "L.png",
        "LA.png",
        "RGBA.png",
        "RGB.jpg",
        "L.jpg",
        "CMYK.jpg",
        "RGB.bmp",
        "RGBA.webp",
        "RGB.avif",
        "RGB.ppm",
        "L.pgm",
        "RGB.jp2",
        "RGBA.tga",
        "RGBA.qoi",
        "RGB.tif",
        "CMYK.tif",
        "F.tif",
        "I.tif",
    ],
)
def test_pixels_are_those_of_pillow(tmp_path, out, name):
    Image.fromarray(noise(17, 23, 4)).convert(name.partition(".")[0]).save(path := tmp_path / name)
    with Image.open(path) as image:
        same(only_image(path, out), np.asarray(image))


@pytest.mark.parametrize("shape", [(9, 11), (9, 11, 2), (9, 11, 3), (9, 11, 4)])
@pytest.mark.parametrize("suffix", ["png", "tif", "jp2"])
def test_sixteen_bits_are_kept(tmp_path, out, shape, suffix):
    pixels, path = noise(*shape, dtype="u2"), tmp_path / f"deep.{suffix}"
    if suffix == "tif":
        tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig", byteorder=">")
    else:
        path.write_bytes((imagecodecs.png_encode if suffix == "png" else imagecodecs.jpeg2k_encode)(pixels))
    same(only_image(path, out), pixels)


def test_avif_keeps_ten_bits(tmp_path, out):
    pixels, path = noise(16, 16, 3, dtype="u2", top=1024), tmp_path / "deep.avif"
    path.write_bytes(imagecodecs.avif_encode(pixels, level=100, bitspersample=10, speed=10))
    same(only_image(path, out), pixels)


@pytest.mark.parametrize(
    ("mark", "top"), [("P5", 4095), ("P5", 65535), ("P6", 65535), ("P5", 100), ("P2", 999)]
)
def test_netpbm_values_are_not_stretched(tmp_path, out, mark, top):
    pixels = noise(*(4, 5, 3)[: 2 + (mark == "P6")], dtype="u2" if top > 255 else "u1", top=top)
    body = pixels.astype(pixels.dtype.newbyteorder(">")).tobytes()
    body = " ".join(map(str, pixels.flat)).encode() if mark == "P2" else body
    (path := tmp_path / "a.pnm").write_bytes(f"{mark}\n# made here\n5 4\n{top}\n".encode() + body)
    same(only_image(path, out), pixels)


@pytest.mark.parametrize("suffix", ["png", "tif", "pbm"])
def test_black_and_white_is_zero_and_one(tmp_path, out, suffix):
    bits = noise(9, 11) > 127
    Image.fromarray(bits).save(path := tmp_path / f"mask.{suffix}")
    same(only_image(path, out), bits.astype("u1"))
    same(only_image(path, tmp_path / "grey", reader_options={"mode": "L"}), bits.astype("u1") * 255)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_images_are_turned_upright(tmp_path, out, orientation, suffix):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(noise(6, 10, 3)).save(path := tmp_path / f"a.{suffix}", exif=exif)
    with Image.open(path) as image:
        same(only_image(path, out), np.asarray(ImageOps.exif_transpose(image)))
    assert ("upright" in notes_of(path)) == (orientation > 1)
    assert only_image(path, tmp_path / "raw", raw=True).shape == (6, 10, 3)


def test_a_palette_is_applied_unless_raw(tmp_path, out):
    image = Image.fromarray(noise(8, 9, 3)).quantize(5)
    image.save(path := tmp_path / "mask.png")
    same(only_image(path, out), np.asarray(image.convert("RGB")))
    raw = convert(path, tmp_path / "raw", raw=True)
    same(raw[0]["image"], np.asarray(image))
    same(raw.constants("mask.png")["@palette"][raw[0]["image"]], np.asarray(image.convert("RGB")))


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "tif"])
def test_every_frame_is_a_row(tmp_path, out, suffix):
    frames = [Image.new("RGB", (7, 5), (80 * index, 0, 9)) for index in range(3)]
    frames[0].save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=frames[1:], lossless=True)
    dataset = convert(path, out, shard_size=100)
    same(dataset["image"][..., :3], np.stack(frames))
    assert list(dataset["page"]) == [0, 1, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "truncate": True},
        {"truncate": True},
        {"bigtiff": True, "compression": "lzw", "tile": (16, 16)},
        {"ome": True, "compression": "zstd"},
    ],
)
def test_microscope_stacks_keep_every_plane(tmp_path, out, options):
    tifffile.imwrite(path := tmp_path / "stack.tif", stack := noise(6, 20, 24, dtype="u2"), **options)
    same(convert(path, out, shard_size=2000)["image"], stack)
    check_cuts_fail(path, [path.stat().st_size // 2])


def test_tiff_planes_become_channels_and_pages_may_differ(tmp_path, out):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        writer.write(planes := noise(3, 5, 6), photometric="rgb", planarconfig="separate")
        writer.write(grey := noise(7, 2))
    first, second = convert(path, out)["image"]
    same(first, planes.transpose(1, 2, 0))
    same(second, grey)


@pytest.mark.parametrize("kind", ["fax", "white-is-zero", "palette"])
def test_a_mode_gives_a_tiff_as_viewers_show_it(tmp_path, out, kind):
    path, stored = tmp_path / "a.tif", noise(9, 8) > 99 if kind == "fax" else noise(9, 8)
    if kind == "palette":
        tifffile.imwrite(path, stored, colormap=noise(3, 256, dtype="u2"))
    else:
        tifffile.imwrite(path, stored, photometric="miniswhite")
    same(only_image(path, out), stored.astype("u1"))
    with Image.open(path) as image:
        shown = np.asarray(image.convert("RGB"))
    same(only_image(path, tmp_path / "shown", reader_options={"mode": "RGB"}), shown)


def test_a_tiff_cut_between_pages_fails(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        for _ in range(4):
            writer.write(noise(5, 6), metadata=None)
    with tifffile.TiffFile(path) as file:
        check_cuts_fail(path, [page.offset + extra for page in file.pages for extra in (0, 20)])


@pytest.mark.parametrize(
    "suffix", ["png", "jpg", "bmp", "webp", "gif", "tif", "ppm", "jp2", "avif", "qoi", "tga"]
)
def test_truncated_images_fail_whatever_pillow_was_told(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    Image.fromarray(noise(64, 64, 3)).save(path := tmp_path / f"a.{suffix}")
    size = path.stat().st_size
    check_cuts_fail(path, [10, size // 2, size - 200])
    failure_of(tmp_path / f"cut{size // 2}a.{suffix}", tmp_path / "encoded", decode="false")
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_an_animation_cut_between_frames_fails(tmp_path):
    frames = [Image.new("RGB", (7, 5), (80 * index, 0, 9)) for index in range(3)]
    frames[0].save(path := tmp_path / "a.gif", save_all=True, append_images=frames[1:], duration=50)
    data = path.read_bytes()
    check_cuts_fail(path, [at for at in range(len(data)) if data[at : at + 4] == b"\0\x21\xf9\x04"])


def test_a_bomb_is_refused_from_its_header(tmp_path, out):
    Image.new("RGB", (8, 8)).save(path := tmp_path / "bomb.png")
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 100_000, 100_000)
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    path.write_bytes(data)
    assert "max_expansion" in failure_of(path, out)


def test_a_frame_that_outgrows_its_header_is_refused(tmp_path, out):
    frames = [Image.new("L", (7, 5), shade) for shade in (0, 99)]
    frames[0].save(path := tmp_path / "a.gif", save_all=True, append_images=frames[1:])
    before, _, after = path.read_bytes().rpartition(struct.pack("<2H", 7, 5))
    path.write_bytes(before + struct.pack("<2H", 20_000, 20_000) + after)
    assert "max_expansion" in failure_of(path, out)


def test_a_false_number_of_frames_is_refused_at_once(tmp_path, out):
    frames = [Image.new("L", (7, 5), shade) for shade in (0, 99)]
    frames[0].save(path := tmp_path / "a.png", save_all=True, append_images=frames[1:])
    data = path.read_bytes()
    chunk, at = b"acTL" + struct.pack(">II", 2**31, 0), data.index(b"acTL")
    path.write_bytes(data[:at] + chunk + zlib.crc32(chunk).to_bytes(4) + data[at + 16 :])
    assert "max_expansion" in failure_of(path, out)


def test_postscript_is_never_run(tmp_path, out):
    Image.new("RGB", (8, 8)).save(path := tmp_path / "a.png", "EPS")
    assert "no image of a known format" in failure_of(path, out)


def test_size_and_mode_make_one_tensor(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    names = ["CMYK.jpg", "L.png", "P.gif", "RGB.jpg", "RGBA.png"]
    for index, name in enumerate(names):
        Image.fromarray(noise(20 + index, 30, 3)).convert(name.partition(".")[0]).save(folder / name)
    found = convert(folder, out, reader_options={"size": "12x8", "mode": "RGB"})["image"]
    for pixels, name in zip(found, names, strict=True):
        with Image.open(folder / name) as image:
            same(pixels, np.asarray(image.convert("RGB").resize((12, 8), Image.Resampling.BILINEAR)))


@pytest.mark.parametrize(("mode", "pixel"), [("L", 21_930), ("RGBA", [60_000, 3000, 19_553, 65_535])])
def test_size_and_mode_keep_the_depth(tmp_path, out, mode, pixel):
    (path := tmp_path / "a.png").write_bytes(
        imagecodecs.png_encode(np.full((9, 9, 3), [60_000, 3000, 19_553], "u2"))
    )
    found = only_image(path, out, reader_options={"size": "3x2", "mode": mode})
    same(found, np.full((2, 3, *np.shape(pixel)), pixel, "u2"))


def test_images_can_be_kept_encoded(tmp_path, out):
    Image.fromarray(noise(9, 9, 3)).save(path := tmp_path / "a.jpg")
    assert only_image(path, out, reader_options={"decode": "false"}) == path.read_bytes()


def test_many_sizes_are_converted_in_one_pass(tmp_path, out, monkeypatch):
    (folder := tmp_path / "in").mkdir()
    images = [noise(*(index + 1, 30 - index, 3)[: 2 + index % 2]) for index in range(20)]
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    passes, rows = [], ShardRows.rows
    monkeypatch.setattr(ShardRows, "rows", lambda *given: passes.append(1) or rows(*given))
    for found, pixels in zip(convert(folder, out)["image"], images, strict=True):
        same(found, pixels)
    assert len(passes) == 1


@pytest.mark.corpus
def test_public_images(corpus, tmp_path):
    for path in (corpus / "image").iterdir():
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            expected = np.asarray(upright.convert("RGBA") if image.mode == "P" else upright)
        expected = tifffile.imread(path) if ".tif" in path.name else expected
        same(only_image(path, tmp_path / path.stem), expected)


def test_a_headless_stack_among_other_pages_is_not_read_in_part(tmp_path, out):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        writer.write(noise(8, 9))
        writer.write(noise(5, 8, 9), truncate=True)
    assert "one header" in failure_of(path, out)


@pytest.mark.parametrize("picture", [b"P5 2 1 255\nab", b"P6 1 1 999\n\0a\0b\0c", b"P4 9 1\nab"])
def test_a_series_of_netpbm_pictures_is_not_read_in_part(tmp_path, out, picture):
    (path := tmp_path / "a.pgm").write_bytes(picture * 2)
    assert "pamsplit" in failure_of(path, out)


def test_a_dicom_file_that_begins_as_a_tiff_is_not_called_damaged(tmp_path, out):
    (tmp_path / "a.dcm").write_bytes(b"II*\0\xff\xff\0\0".ljust(128, b"\0") + b"DICM\x02" + bytes(400))
    with pytest.raises(sm.JobError, match="no image file but DICOM"):
        convert(tmp_path / "a.dcm", out)


@pytest.mark.parametrize("mode", ["RGB", "P", "1"])
def test_a_picture_of_many_strips_equals_pillow_s(tmp_path, out, monkeypatch, mode):
    monkeypatch.setattr("shardmill.tasks.formats.media.image.pixels._STRIP_PIXELS", 30)
    pixels = np.random.default_rng(0).integers(256, size=(11, 9, 3), dtype="u1")
    Image.fromarray(pixels).convert(mode).save(
        path := tmp_path / "a.png", transparency=(1, 2, 3) if mode == "RGB" else 1
    )
    with Image.open(path) as image:
        wanted = np.asarray(image.convert("RGBA").convert("L"))
    assert np.array_equal(sm.read(path, reader_options={"mode": "L"}).head(1)["image"][0], wanted)


def test_small_tiff_files_of_every_plain_kind_keep_their_pixels(tmp_path, out, capfd):
    random, written = np.random.default_rng(0), {}
    kinds = itertools.product(
        [None, "lzw"],
        ["u1", "<u2", ">i4", ">f4", "f2"],
        [(), (3,), (4,)],
        [None, (16, 16)],
    )
    for number, (compression, dtype, channels, tile) in enumerate(kinds):
        written[name := f"{number:03}.tif"] = (random.random((19, 21, *channels)) * 200).astype(dtype)
        options = {"compression": compression, "tile": tile, "rowsperstrip": 4, "description": name}
        options |= {"photometric": "rgb" if channels else None, "predictor": compression == "lzw"}
        tifffile.imwrite(tmp_path / name, written[name], extratags=[(65000, "H", 1, 7, False)], **options)
    ds = convert(tmp_path / "*.tif", out)
    assert len(ds) == len(written)
    for row in ds:
        assert np.array_equal(row["image"], written[row["_source"]]), row["_source"]
    assert ds.constants("037.tif") == {"@description": "037.tif"}
    assert "TIFF" not in capfd.readouterr().err


@pytest.mark.parametrize("compression", ["zlib", "lzw"])
def test_a_small_tiff_with_a_damaged_strip_fails(tmp_path, out, compression):
    pixels = np.random.default_rng(0).integers(9, size=(64, 64), dtype="u2")
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, compression=compression)
    path.write_bytes(path.read_bytes()[:-600] + bytes([255] * 600))
    with pytest.raises(sm.ShardmillError, match=r"a\.tif"):
        convert(path, out)


def test_a_mode_holds_the_files_to_one_depth(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    for name, dtype in [("a", "u2"), ("b", "u1")]:
        Image.fromarray(np.full((4, 4), np.iinfo(dtype).max, dtype)).save(folder / f"{name}.png")
    grey = {"reader_options": {"mode": "L"}}
    with pytest.raises(sm.JobError, match=r"a\.png: its pixels are uint16.*--align none"):
        convert(folder, out, **grey)
    assert convert(folder, out, on_error="skip", **grey).sources == ["b.png"]
    assert verify(out) == []
    with pytest.raises(sm.JobError, match=r"a\.png: its pixels are uint16"):
        convert(folder, out, mode="append")
    for name, options in {"aligned": {"align": "none", **grey}, "plain": {}}.items():
        assert convert(folder, tmp_path / name, **options)["image"][:, 0, 0].tolist() == [65535, 255]
