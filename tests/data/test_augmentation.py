import json
from dataclasses import asdict

import numpy as np
import pytest
from PIL import ImageEnhance

from flax_inception.data.augmentation import PAPER, Augmentation, draw
from flax_inception.data.preprocessing import Preprocessing
from flax_inception.errors import UserError
from tests.data.pictures import photo

DRAWS = draw(0, 0, 2000)


def test_draws_depend_only_on_seed_and_position():
    np.testing.assert_array_equal(draw(0, 1234, 5), DRAWS[1234:1239])
    assert not np.isin(draw(1, 0, 5)["flip"], DRAWS["flip"]).any()


def test_boxes_cover_the_papers_areas_and_aspects_as_torchvisions_do():
    torch = pytest.importorskip("torch")
    from torchvision.transforms import RandomResizedCrop

    left, top, right, bottom = np.array([PAPER.box(500, 375, row) for row in DRAWS]).T
    assert min(left.min(), top.min()) >= 0 and right.max() <= 500 and bottom.max() <= 375
    area, aspect = (right - left) * (bottom - top) / (500 * 375), (right - left) / (bottom - top)
    assert 0.08 <= area.min() < 0.09 and area.max() > 0.9
    assert 0.75 <= aspect.min() < 0.76 and 1.32 < aspect.max() < 1.3334

    torch.manual_seed(0)
    image = torch.empty(3, 375, 500)
    theirs = np.array(
        [RandomResizedCrop.get_params(image, (0.08, 1), (0.75, 4 / 3)) for _ in DRAWS]
    )
    ours = np.stack([top, left, bottom - top, right - left], 1)
    quartiles = [np.percentile(boxes, [25, 50, 75], axis=0) for boxes in (ours, theirs)]
    np.testing.assert_allclose(*quartiles, atol=12)


def test_a_strip_gets_the_largest_box_that_fits():
    left, top, right, bottom = PAPER.box(9000, 30, DRAWS[0])
    assert (right - left, bottom - top) == pytest.approx((40, 30))


@pytest.mark.parametrize("side", [60, 200, 1600])  # enlarged, shrunk, and decoded smaller
def test_a_crop_shows_its_box(side, tmp_path):
    image, crops = photo(side, side * 3 // 4), Augmentation(0.08, 4 / 3)
    image.save(path := tmp_path / "photo.jpg", quality=98, subsampling=0)
    for row in DRAWS[:10]:
        expected = np.asarray(image.resize((64, 64), box=crops.box(*image.size, row)), float)
        assert np.abs(crops.crop(path, Preprocessing(64), row) - expected).mean() < 1.5


def test_a_large_picture_is_averaged_and_not_sampled():
    stripes = np.resize(np.uint8([0, 255]), (900, 900))
    for row in DRAWS[:10]:
        crop = Augmentation(0.5).crop(stripes, Preprocessing(16), row)
        np.testing.assert_allclose(crop, np.full((16, 16, 3), 127.5), atol=5)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_colours_change_as_with_pillows_three_enhancers(mode):
    image = photo(32, 32).point(lambda value: 100 + value // 5)  # so that nothing clips on the way
    halves = (0.5,) * len(mode)
    preprocessing = Preprocessing(32, 1.0, mean=halves, std=halves)
    for row in DRAWS[:20]:
        expected = image.convert(mode)
        steps = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
        for enhancer, number in zip(steps, row["colour"], strict=True):
            expected = enhancer(expected).enhance(0.6 + 0.8 * number)
        found = Augmentation(photometric=0.4).crop(image, preprocessing, row)
        np.testing.assert_allclose(found.squeeze().astype(int), expected, atol=3.5)


def finished(augmentation, image):
    return augmentation.finish(np.repeat(image[None], len(DRAWS), 0), DRAWS)


def test_half_of_the_images_are_mirrored():
    image = np.asarray(photo(6, 6))
    images = finished(Augmentation(flip=True), image)
    mirrored = (images == image[:, ::-1]).all((1, 2, 3))
    assert 0.47 < mirrored.mean() < 0.53 and (images[~mirrored] == image).all()


def test_every_shift_occurs_and_brings_in_black():
    image = np.asarray(photo(6, 6))
    padded = np.pad(image, [(2, 2), (2, 2), (0, 0)])
    expected = {padded[y : y + 6, x : x + 6].tobytes() for y in range(5) for x in range(5)}
    assert {moved.tobytes() for moved in finished(Augmentation(shift=2), image)} == expected


def test_erasing_covers_one_rectangle_in_its_share_of_the_images():
    erased = finished(Augmentation(erase=0.25), np.zeros((50, 50, 1), np.uint8))[..., 0] > 0
    erased = erased[erased.any((1, 2))]
    assert 0.22 < len(erased) / len(DRAWS) < 0.28
    np.testing.assert_array_equal(erased, erased.any(2)[:, :, None] & erased.any(1)[:, None])
    assert 0.01 < erased.mean((1, 2)).min() < 0.03 and 0.3 < erased.mean((1, 2)).max() < 0.36


def test_the_default_gives_the_evaluation_crop():
    preprocessing = Preprocessing(16, mean=(0.5,), std=(0.5,))
    found = Augmentation().crop(photo(), preprocessing, DRAWS[0])
    np.testing.assert_array_equal(found, preprocessing.crop(photo()))


def test_it_is_a_checked_json_value():
    assert Augmentation(**json.loads(json.dumps(asdict(PAPER)))) == PAPER
    with pytest.raises(UserError, match="out of range"):
        Augmentation(min_area=8)
