import io
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from fsjax import InputError, modalities
from fsjax.io import images
from fsjax.io.dispatch import open_source
from fsjax.modalities.base import Options

GRADIENT = np.tile(np.arange(0, 240, 10, np.uint8), (16, 1))


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GRADIENT)).save(path, exif=exif, quality=100)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("grey.PNG", lambda p: Image.fromarray(GRADIENT).save(p)),
        ("palette.bmp", lambda p: Image.fromarray(GRADIENT).convert("P").save(p)),
        ("alpha.webp", lambda p: Image.fromarray(GRADIENT).convert("RGBA").save(p, lossless=True)),
        ("cmyk.tiff", lambda p: Image.fromarray(GRADIENT).convert("CMYK").save(p)),
        ("deep é.png", lambda p: Image.fromarray(GRADIENT.astype(np.uint16) * 257).save(p)),
        (
            "deep.tif",
            lambda p: Image.fromarray((GRADIENT.astype(np.uint16) * 257).astype(">u2")).save(p),
        ),
        ("turned.JPG", turned),
        ("grey.pgm", lambda p: Image.fromarray(GRADIENT).save(p)),
        ("still.gif", lambda p: Image.fromarray(GRADIENT).save(p)),
        ("new.avif", lambda p: Image.fromarray(GRADIENT).save(p, quality=100)),
        ("float.tif", lambda p: tifffile.imwrite(p, GRADIENT.astype("f4"))),
        (
            "negative.tif",
            lambda p: tifffile.imwrite(p, ~(GRADIENT * np.uint16(257)), photometric=0),
        ),
    ],
)
def test_every_image_mode_decodes_to_the_same_pixels(tmp_path, name, save):
    (tmp_path / "a b").mkdir()
    save(tmp_path / "a b" / name)
    for junk in (".DS_Store", "Thumbs.db", "._x.png", "notes.txt"):
        (tmp_path / junk).write_bytes(b"junk")
    (path,) = images.find(tmp_path)
    pixels = images.convert_channels(images.decode(path), 1)[..., 0]
    np.testing.assert_allclose(pixels.astype(float), GRADIENT, atol=2)


def test_too_many_pixels_are_refused(tmp_path):
    Image.new("1", (10_001, 10_000)).save(tmp_path / "huge.png")
    with pytest.raises(InputError, match=r"huge\.png.*100,000,000"):
        images.decode(tmp_path / "huge.png")


def fitted(data):
    return modalities.fit_modality(open_source(data, "images"), Options())


def encoded(modality, data):
    return np.concatenate(list(modality.examples(modality.open(data))))


DEEP = (np.random.default_rng(0).integers(0, 900, (3, 8, 10, 3)) + 1000 * np.arange(3)).astype("u2")


@pytest.mark.parametrize(
    ("suffix", "x", "save"),
    [
        (".png", DEEP, lambda p, x: p.write_bytes(imagecodecs.png_encode(x))),
        (".tif", DEEP, lambda p, x: tifffile.imwrite(p, x, compression="lzw")),
        (
            ".tif",
            DEEP,
            lambda p, x: tifffile.imwrite(
                p, x.transpose(2, 0, 1), photometric="rgb", planarconfig=2
            ),
        ),
        (".tif", np.float32(20 + DEEP[..., :1] / 300), lambda p, x: tifffile.imwrite(p, x[..., 0])),
    ],
)
def test_deep_images_keep_their_depth_and_fill_the_range_as_files_and_as_arrays(
    tmp_path, suffix, x, save
):
    for index, image in enumerate(x):
        save(tmp_path / f"{index}{suffix}", image)
    expected = 25.5 + 204.0 * (x - x.min()) / np.ptp(x) * np.ones(3)
    for normal in (x, tmp_path):
        for new in (x, tmp_path):
            np.testing.assert_allclose(encoded(fitted(normal), new), expected, atol=1)


@pytest.mark.parametrize("scale", [np.uint16(257), 1 / 255, 1.0])
def test_dim_bytes_in_another_type_are_not_stretched(scale):
    x = (DEEP // 100 + 20).astype("u1")
    for new in (x, x * scale):
        np.testing.assert_allclose(encoded(fitted(x * scale), new), x, atol=1e-3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_image_is_turned_upright_as_pillow_turns_a_plain_one(tmp_path, orientation):
    plain = Image.fromarray(x := (DEEP[0] % 256).astype("u1"))
    plain.getexif()[0x0112] = orientation
    tifffile.imwrite(
        tmp_path / "x.tif", x * np.uint16(257), extratags=[(0x0112, "H", 1, orientation)]
    )
    np.testing.assert_allclose(
        images.decode(tmp_path / "x.tif"), ImageOps.exif_transpose(plain), atol=1e-3
    )


def test_one_frame_in_any_form_is_one_image():
    frames = (DEEP % 256).astype("u1")
    Image.fromarray(frames[0]).save(file := io.BytesIO(), "png")
    for one in (
        frames[0],
        frames[0] / 255,
        Image.fromarray(frames[0]),
        file.getvalue(),
        [file.getvalue()],
    ):
        np.testing.assert_allclose(encoded(fitted(frames), one), frames[:1], atol=1e-3)
    assert len(encoded(fitted(frames), frames[0, ..., 0])) == 1


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".webp"])
def test_each_page_of_a_stack_is_an_image(tmp_path, suffix):
    first, *rest = (Image.new("L", (9, 9), level) for level in (10, 90, 200))
    first.save(tmp_path / f"x{suffix}", save_all=True, append_images=rest, lossless=True)
    assert encoded(fitted(tmp_path), tmp_path).mean((1, 2, 3)).tolist() == [10, 90, 200]
    assert open_source(tmp_path).get_ids(np.arange(3)) == [
        f"x{suffix}#{page}" for page in (1, 2, 3)
    ]


def test_a_folder_is_walked_once_and_other_files_are_counted(tmp_path):
    (tmp_path / "good" / "b").mkdir(parents=True)
    for name in ("good/b/1.png", "beside.png"):
        Image.fromarray(GRADIENT).save(tmp_path / name)
    for name, target in (("a", "good/b"), ("latest", "good"), ("up", ".")):
        (tmp_path / "good" / name).symlink_to(tmp_path / target)
    (tmp_path / "good" / "2.CR2").write_bytes(b"raw")
    with pytest.warns(UserWarning, match=r"skipped 1 other files \(1 \.cr2\)"):
        source = open_source(tmp_path / "good")
    assert source.get_ids(np.arange(len(source))) == ["b/1.png"]


def test_heic():
    pixels = images.decode(Path(__file__).parents[1] / "data" / "gradient.heic")
    np.testing.assert_allclose(pixels.mean(2), GRADIENT, atol=3)
