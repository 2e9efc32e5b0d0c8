"""Generates the built-in pictures, in kinds whose pixel statistics differ enough to be judged separately."""

import string
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from onnxweld.graph.nodes import Array

_SIZE = (512, 384)
_MAX_SHAPE_COUNT = 1500
_MIN_RADIUS, _MAX_RADIUS = 3, 250
_PHOTO_COUNT = 4
_DOCUMENT_STYLES = ((255, 0, 11), (250, 30, 16), (232, 60, 24), (255, 20, 36))  # paper level, ink level, font size
_LOW_CONTRAST_LEVELS = ((128, 3), (90, 10), (170, 6), (240, 3))  # mean and standard deviation
_DARK_LEVELS = ((8, 4), (15, 8), (25, 12), (40, 20))


def generate_pictures() -> Iterator[tuple[str, Image.Image]]:
    """Yield the kind and the image of each picture. They are the same on each call."""
    random = np.random.default_rng(0)
    for _ in range(_PHOTO_COUNT):
        yield "photo-like pictures", _draw_photo(random)
    for style in _DOCUMENT_STYLES:
        yield "documents", _draw_document(random, *style)
    for kind, levels in (("low-contrast pictures", _LOW_CONTRAST_LEVELS), ("dark pictures", _DARK_LEVELS)):
        for index, (mean, deviation) in enumerate(levels):
            photo = _draw_photo(random)
            # Scans and X-rays are gray.
            yield kind, _set_levels(photo.convert("L").convert("RGB") if index % 2 else photo, mean, deviation)


def _draw_photo(random: np.random.Generator) -> Image.Image:
    """Draw overlapping shapes of every size, whose edges and spectrum resemble those of a photograph."""
    palette = random.uniform(0, 255, (6, 1)) + random.normal(0, random.uniform(5, 70), (6, 3))
    picture = Image.new("RGB", _SIZE, _clip_color(palette[0]))
    canvas = ImageDraw.Draw(picture)
    shape_count = random.integers(_MAX_SHAPE_COUNT // 20, _MAX_SHAPE_COUNT)
    radii = 1 / random.uniform(1 / _MAX_RADIUS, 1 / _MIN_RADIUS, shape_count)
    for radius in np.sort(np.concatenate([radii, random.uniform(_MAX_RADIUS / 5, _MAX_RADIUS, 8)]))[::-1]:
        center, half_size = random.uniform(0, _SIZE), radius * random.uniform(0.4, 1.6, 2)
        draw_shape = canvas.ellipse if random.random() < 0.7 else canvas.rectangle
        color = _clip_color(random.choice(palette) + random.normal(0, 15))
        draw_shape([*(center - half_size), *(center + half_size)], color)
    return picture.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 1.5)))


def _draw_document(random: np.random.Generator, paper_level: int, ink_level: int, font_size: int) -> Image.Image:
    """Draw a page of random words, with some horizontal rules."""
    height, width = _SIZE
    margin = width // 12
    page = Image.new("L", (width, height), paper_level)
    canvas, font = ImageDraw.Draw(page), ImageFont.load_default(font_size)
    characters = list(string.ascii_lowercase * 2 + string.digits + "ABCDE.," + " " * 14)
    for top in range(margin, height - 2 * margin, font_size * 3 // 2):
        if random.random() < 0.15:
            canvas.line([margin, top + font_size // 2, width - margin, top + font_size // 2], ink_level)
        else:
            character_count = int(random.uniform(1, 2) * (width - 2 * margin) / font_size)
            canvas.text((margin, top), "".join(random.choice(characters, character_count)), ink_level, font)
    return page.convert("RGB")


def _set_levels(picture: Image.Image, mean: float, deviation: float) -> Image.Image:
    pixels = np.asarray(picture, np.float32)
    scaled = (pixels - pixels.mean()) * (deviation / pixels.std()) + mean
    return Image.fromarray(np.rint(scaled).clip(0, 255).astype(np.uint8))


def _clip_color(values: Array) -> tuple[int, ...]:
    return tuple(int(value) for value in np.clip(values, 0, 255))
