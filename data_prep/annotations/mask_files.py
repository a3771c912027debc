"""Decoding of mask images, in the forms that image editors and scripts save."""

import functools
from pathlib import Path

import numpy as np
from PIL import Image

from refseg_jax.errors import UserError
from refseg_jax.io.images import apply_orientation, open_image_header, wrap_image_errors

from .mask_levels import MIN_NOISY_INTENSITY, has_dim_objects, has_soft_edges

IGNORE_LABEL = 255  # marks the pixels between the objects of a PASCAL or DAVIS mask
BLACK, WHITE = 0, 255
MIN_WHITE_LEVEL = 0.9  # in fractions of the range of the pixel type


def read_mask(file: Path | bytes, name: object, *, one_object: bool = False) -> np.ndarray:
    """Return the foreground of a mask `file` as bool [height, width]. `MaskImage` describes the arguments."""
    return MaskImage(file, name).select_foreground(one_object=one_object)


class MaskImage:
    """A decoded mask file.

    Args:
        file: The path or the content of the file.
        name: What error messages call the file.
    """

    def __init__(self, file: Path | bytes, name: object) -> None:
        self.name = name
        with wrap_image_errors(name):
            image = open_image_header(file)
            self._is_jpeg = image.format in ("JPEG", "MPO")
            self._image = apply_orientation(image)
            self._ids, self._intensity = _compute_ids_and_intensity(self._image)

    @functools.cached_property
    def is_white(self) -> np.ndarray:
        """Whether each pixel is white, as bool [height, width]. Transparency or palette index 0 overrides colors."""
        image = self._image
        if image.mode == "F" or (
            image.has_transparency_data and image.convert("RGBA").getchannel("A").getextrema() != (255, 255)
        ):
            return np.zeros(self._ids.shape, bool)
        if image.mode.startswith("I"):
            return self._ids == 2**16 - 1
        return (np.asarray(image.convert("L")) >= MIN_WHITE_LEVEL * WHITE) & (self._ids != 0)

    @property
    def has_white_pixels(self) -> bool:
        """Whether any pixel is white."""
        return bool(self.is_white.any())

    @functools.cached_property
    def white_border_fraction(self) -> float:
        """The fraction of the pixels on the image's border that are white."""
        return float(np.concatenate([self.is_white[[0, -1]], self.is_white[:, [0, -1]]], axis=None).mean())

    @property
    def is_binary(self) -> bool:
        """Whether the mask has only a foreground and a background, apart from soft edges and noise."""
        return self._has_one_id or self._is_soft

    @property
    def has_several_values(self) -> bool:
        """Whether the mask has more than one exact nonzero value. A JPEG has no exact values."""
        return not self._is_jpeg and not self._has_one_id

    @functools.cached_property
    def _has_one_id(self) -> bool:
        return not self._is_jpeg and bool(((self._ids == 0) | (self._ids == self._ids.max())).all())

    @functools.cached_property
    def _is_soft(self) -> bool:
        return not self._has_one_id and (self._is_jpeg or has_soft_edges(self._ids, self._intensity))

    def select_value(self, value: int) -> np.ndarray:
        """Return the pixels with the gray level or palette index `value`, as bool [height, width]."""
        is_palette = self._image.mode == "P"
        is_color_name = value == WHITE or (value == BLACK and not is_palette)
        if is_color_name and self.has_white_pixels and self.is_binary:  # at any bit depth, and with soft edges
            return self.select_foreground() == (value == WHITE)
        if self._is_jpeg:
            raise UserError(f"{self.name} is a JPEG, which does not preserve exact values: save it as a PNG")
        return (np.asarray(self._image) if is_palette else self._ids) == value

    def select_foreground(self, *, one_object: bool = False) -> np.ndarray:
        """Return the pixels that are not black, transparent or at palette index 0, as bool [height, width].

        With `one_object`, a file with several instance ids is rejected. Otherwise, the result is their union.
        """
        if self._has_one_id:
            return self._ids > 0
        if self._is_soft:
            return self._threshold_intensity()
        instance_ids = self._list_instance_ids()
        if one_object and len(instance_ids) > 1:
            listed_ids = ", ".join(map(str, instance_ids[:5]))
            raise UserError(
                f"{self.name} contains several objects ({listed_ids}): give each row's id in a `mask_value` column"
            )
        return np.isin(self._ids, instance_ids)

    def _threshold_intensity(self) -> np.ndarray:
        maximum = self._intensity.max()
        if self._is_jpeg and 0 < maximum < MIN_NOISY_INTENSITY:
            raise UserError(
                f"{self.name} is a JPEG, whose compression noise hides such low values: save the mask as a PNG"
            )
        if has_dim_objects(self._intensity):
            raise UserError(
                f"{self.name} has several gray levels that smoothing or compression has mixed: "
                "save it as a PNG with exact ids, and resize it only with nearest-neighbor sampling"
            )
        foreground = self._intensity > maximum / 2
        if foreground.all() and self.has_white_pixels and not self.is_white.all():
            raise self._make_background_error()
        return foreground

    def _list_instance_ids(self) -> np.ndarray:
        background_id, *other_ids = np.unique(self._ids)
        if background_id != 0:
            raise self._make_background_error()
        instance_ids = np.array(other_ids)
        if instance_ids[-1] != IGNORE_LABEL or instance_ids[-2] >= 128:
            return instance_ids
        # The ignore label accompanies small or consecutive ids. Next to a gray level such as 127, 255 may be an object.
        if self._image.mode == "P" or instance_ids[-2] < max(MIN_NOISY_INTENSITY, 2 * len(instance_ids)):
            return instance_ids[:-1]
        raise UserError(
            f"{self.name} has the values {instance_ids[-2]} and {IGNORE_LABEL}, which is either an object or the "
            "ignore label: give each row's id in a `mask_value` column"
        )

    def _make_background_error(self) -> UserError:
        return UserError(
            f"{self.name} has no black or transparent background, so its foreground is ambiguous: "
            "save it as a white object on black, or give the object's value in a `mask_value` column"
        )


def _compute_ids_and_intensity(image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """Return two arrays [height, width]: an id for each color, 0 for the background, and the brightness or opacity.

    They are the same object if the ids are the intensities.
    """
    if image.mode in ("1", "L", "F") or image.mode.startswith("I"):
        gray = np.asarray(image)
        return gray, gray
    rgba = np.asarray(image.convert("RGBA"))
    *channels, alpha = np.unstack(rgba, axis=-1)
    brightness = functools.reduce(np.maximum, channels)  # much faster than `max` along so short an axis
    is_alpha_mask = alpha.min() == 0 or (alpha.min() < alpha.max() and brightness.min() > 0)
    if is_alpha_mask and np.array_equal(np.unique(brightness[alpha > 0]), [0, 255]):
        foreground = brightness * (alpha > 0)  # a black and white mask with a transparent margin
        return foreground, foreground
    intensity = alpha if is_alpha_mask else brightness
    if image.mode == "P":
        palette_indices = np.asarray(image)
        # Index 0 is the background, unless an image editor has reordered the palette.
        if intensity.all() or not intensity[palette_indices == 0].any():
            return palette_indices, intensity
    if is_alpha_mask or (rgba[..., :2] == rgba[..., 1:3]).all():  # or gray in all channels
        return intensity, intensity
    packed_rgb = rgba.view(">u4")[..., 0] >> 8
    return packed_rgb, intensity
