"""A prediction together with its image and expression, which can be drawn, saved and shown in a notebook."""

import dataclasses
import itertools
import json
import mimetypes
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pillow_heif
from PIL import Image

from ..errors import UserError
from ..io.file_names import FileNameAllocator
from ..io.images import IMAGE_SUFFIXES, encode_png, mask_to_image
from ..structures import masks
from ..structures.prediction import Instance, Prediction, get_fields
from ..visualization import overlays
from ..visualization.attention_maps import draw_attention_maps

if TYPE_CHECKING:
    import supervision

MASK_SUFFIX = ".mask.png"
ATTENTION_SUFFIX = ".attention.jpg"
_DATA_SUFFIXES = (".jsonl", ".npy", ".npz", ".pkl", ".pt", ".yaml", ".yml")  # file types that `mimetypes` may lack
JPEG_QUALITY = 92
NOTEBOOK_LONG_SIDE = 640  # in pixels


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result(Prediction):
    """The zero, one or several objects that one expression refers to in one image, as `predict` returns them.

    All coordinates are in pixels of the image as displayed, after its EXIF rotation. A notebook shows a result as
    its overlay. A result holds a reference to its image, so to keep many of them, store their `to_json()`.

    Attributes:
        expression: The text that was searched for.
        image: The input, as an RGB PIL image.
        found: False if the model predicts that nothing matches, or if `score` < `min_score`: the mask is then empty
            and the box is zeros. Also False if a model that predicts masks returned an empty one.
        presence: The probability that anything matches the expression, or None if the model does not estimate it.
        instances: The objects, best first, each with `box`, `mask`, `rle`, `polygons`, `holes` and `score`. The list
            is empty if `found` is False. The attributes below describe their union.
        box: float [4], as x0, y0, x1, y1.
        mask: bool [height, width]. It is decoded from `rle` at each access.
        rle: The same mask in COCO's run-length encoding.
        polygons: The boundary of each part of the mask, as float [vertices, 2] with at least 3 vertices.
        holes: The boundary of each hole in those parts, in the same format.
        rings: The polygons as PolyFormer emitted them, each float [vertices, 2], including holes and degenerate rings
            of 1 or 2 vertices. None if the model predicts the mask directly.
        score: The confidence of the best instance, in [0, 1]. Scores of different models are not comparable.
        truncated: Whether PolyFormer reached `max_tokens` before it completed the polygon.
        attention: PolyFormer's cross-attention for each vertex, as [vertices, rows, columns], or None.
        candidates: The boxes that cascade ranked, with their scores, or None.
        best_guess: If `found` is False, the `box`, `mask` and `instances` that the model would otherwise return.
    """

    expression: str
    image: Image.Image = dataclasses.field(repr=False)

    @classmethod
    def from_prediction(
        cls,
        prediction: Prediction,
        expression: str,
        image: Image.Image,
        min_score: float = 0.0,
        emits_masks: bool = True,
    ) -> Self:
        """Combine `prediction` with its `expression` and `image`, without the instances that score below `min_score`.

        `emits_masks` is False for a model that predicts only boxes, whose empty mask does not mean "not found".
        """
        prediction = _filter_instances(prediction, min_score, emits_masks)
        return cls(**get_fields(prediction, Prediction), expression=expression, image=image)

    def draw(self, long_side: int | None = None) -> Image.Image:
        """Return the overlay: a copy of the image with the expression, and each instance's box, mask and score.

        Each instance has its own color. If `found` is False, the overlay has only a label that says so.

        Args:
            long_side: The length of the overlay's longer side, in pixels. The default is that of the image.
        """
        overlay = overlays.draw_instances(self.image, self.instances, long_side=long_side)
        scale = max(overlay.size) / max(self.image.size)
        if not self.found:
            label = overlays.format_label(self.expression, self.score if self.presence is None else None)
            overlays.draw_label(overlay, f"{label}  not found".lstrip(), tuple(self.box[:2] * scale))
        is_plural = len(self.instances) > 1
        if is_plural and (caption := overlays.format_label(self.expression, None)):
            overlays.draw_label(overlay, caption, (0, 0))  # on one instance, it would hide that instance's neighbors
        colored_instances = zip(self.instances, itertools.cycle(overlays.INSTANCE_COLORS), strict=False)
        for instance, color in reversed(list(colored_instances)):
            label = overlays.format_label("" if is_plural else self.expression, instance.score)
            overlays.draw_label(overlay, label, tuple(instance.box[:2] * scale), color, small=is_plural)
        return overlay

    def draw_attention(self) -> Image.Image:
        """Return a grid of heat maps of the decoder's cross-attention, at up to eight vertices of the polygon.

        Raises:
            UserError: If the result is empty, if its polygon was not decoded by PolyFormer, or if it was predicted
                with `with_attention=False`.
        """
        if self.attention is None or not self.rings:
            raise UserError("this result has no attention maps: they need a PolyFormer polygon and with_attention=True")
        return draw_attention_maps(self.image, self.rings, self.attention)

    def to_json(self) -> dict[str, Any]:
        """Return the result as a JSON-serializable dict, without the image.

        The keys are `expression`, `found`, `presence`, `box`, `score`, `truncated`, `polygons`, `holes`,
        `segmentation`, which holds `rle`, and `instances`. Each instance has its own `box`, `score`, `polygons`,
        `holes` and `segmentation`.
        """
        return {
            "expression": self.expression,
            "found": self.found,
            "presence": self.presence,
            **_convert_instance_to_json(self),
            "truncated": self.truncated,
            "instances": [_convert_instance_to_json(instance) for instance in self.instances],
        }

    def to_supervision(self, class_id: int = 0) -> supervision.Detections:
        """Return the instances as `supervision.Detections`, which is empty if `found` is False.

        It has `xyxy`, `mask`, `confidence`, `class_id`, and the expression as `data["class_name"]`. `mask` is None for
        a model that predicts only boxes. This needs `pip install supervision`.

        Args:
            class_id: The class of every instance, which selects its color in supervision's annotators. Give each
                expression its own before `supervision.Detections.merge`.
        """
        try:
            import supervision
        except ModuleNotFoundError:
            raise UserError("to_supervision() needs the supervision package: pip install supervision") from None
        instances = self.instances
        instance_masks = np.array([instance.mask for instance in instances], bool).reshape(-1, *self.rle["size"])
        return supervision.Detections(
            xyxy=np.array([instance.box for instance in instances], np.float32).reshape(-1, 4),
            mask=None if instances and not instance_masks.any() else instance_masks,
            confidence=np.array([instance.score for instance in instances], np.float32),
            class_id=np.full(len(instances), class_id),
            data={"class_name": np.array([self.expression] * len(instances), str)},
        )

    def save(self, path: str | os.PathLike) -> Path:
        """Write the JSON or the overlay to a file, or the overlay, the mask and the JSON to a directory.

        Args:
            path: A `.json` file gets `to_json()`, and an image file such as `.jpg`, `.png` or `.tiff` gets the
                overlay. Both are overwritten. Any other name, an existing directory, or a string that ends in a slash
                is a directory, which gets `EXPRESSION.jpg`, `EXPRESSION.mask.png` and `EXPRESSION.json`; a name that
                is already in use gets a number. Missing directories are created.

        Returns:
            The path of the file, or of the overlay in the directory.

        Raises:
            UserError: If `path` names a file of another type, such as `.csv`.
        """
        has_trailing_slash = os.fspath(path).endswith(os.sep)
        path = Path(path).expanduser()
        suffix = path.suffix.lower()
        if has_trailing_slash or path.is_dir() or not (path.exists() or _is_file_suffix(suffix)):
            return self.save_files(FileNameAllocator(path))
        if suffix not in (".json", *IMAGE_SUFFIXES):
            raise UserError(
                f"cannot save a result as {path}: give a .json file, an image file such as .png, "
                "or a directory with a trailing slash"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        if suffix == ".json":
            path.write_text(json.dumps(self.to_json()) + "\n", encoding="ascii")
            return path
        if suffix in (".heic", ".heif"):
            pillow_heif.register_heif_opener()
        options: dict[str, Any] = (
            {"compression": "tiff_lzw"} if suffix in (".tif", ".tiff") else {"quality": JPEG_QUALITY}
        )
        self.draw().save(path, **options)
        return path

    def save_files(
        self, allocator: FileNameAllocator, image_path: Path | None = None, *, with_attention: bool = False
    ) -> Path:
        """Write the overlay, the mask and the JSON under an unused name, and return the path of the overlay.

        Args:
            allocator: Chooses an unused name in its directory. Reuse it for many results, so that the directory is
                listed only once.
            image_path: The input's path. It is recorded in the JSON, and its stem is the prefix of the file names.
            with_attention: Whether to write `draw_attention()` too, if the result has a polygon.
        """
        json_path = allocator.create_file(".json", image_path.stem if image_path else "", self.expression)
        content = self.to_json()
        if image_path:
            content = {"image": str(image_path)} | content
        json_path.write_text(json.dumps(content) + "\n", encoding="ascii")
        json_path.with_suffix(MASK_SUFFIX).write_bytes(encode_png(mask_to_image(self.mask)))
        if with_attention and self.rings:
            self.draw_attention().save(json_path.with_suffix(ATTENTION_SUFFIX), quality=JPEG_QUALITY)
        return self.save(json_path.with_suffix(".jpg"))

    def _repr_png_(self) -> bytes:
        return encode_png(self.draw(NOTEBOOK_LONG_SIDE))


def _filter_instances(prediction: Prediction, min_score: float, emits_masks: bool) -> Prediction:
    """Return `prediction` without its empty instances and those below `min_score`. If none is left, it is not found."""
    if not prediction.found:
        return prediction
    confident_instances = [instance for instance in prediction.instances if instance.score >= min_score]
    if not confident_instances:
        return dataclasses.replace(prediction, found=False)
    instances = [instance for instance in confident_instances if not emits_masks or masks.compute_area(instance.rle)]
    if len(instances) == len(prediction.instances):
        return prediction
    if not instances and not masks.compute_area(prediction.rle):
        return dataclasses.replace(prediction, found=False, best_guess=prediction)  # keeps the predicted box
    return prediction.replace_instances(instances)


def _convert_instance_to_json(instance: Instance) -> dict[str, Any]:
    return {
        "box": instance.box.tolist(),
        "score": instance.score,
        "polygons": [ring.tolist() for ring in instance.polygons],
        "holes": [ring.tolist() for ring in instance.holes],
        "segmentation": instance.rle,
    }


def _is_file_suffix(suffix: str) -> bool:
    """Return whether `suffix` is that of a file type, unlike the end of a directory name such as `run.v2`."""
    # A new instance has only Python's own table, which is the same on every system.
    return suffix in (*IMAGE_SUFFIXES, *_DATA_SUFFIXES, *mimetypes.MimeTypes().types_map[True])
