"""The trained networks' inputs and targets, on the host. Data workers run this module, so it does not import JAX."""

import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ...data.dataset import Dataset
from ...data.feature_cache import FeatureCache
from ...data.loader import Arrays
from ...data.records import Example, ExampleSummary, Record
from ...errors import UserError
from ...structures.boxes import compute_iou
from .candidates import BOX_WINDOWS, COLOR_CHANNELS
from .config import CascadeConfig
from .grammar import parse_subject, quantify_plural
from .instances import INSTANCE_FEATURE_COUNT, MATCH_IOU, match_instances
from .words import MAX_WORDS, make_queries, split_words

_FEATURE_DTYPES = {"boxes": np.float32, "instance_boxes": np.float32, "number": np.int32}  # the others are float16


def get_feature_shapes(config: CascadeConfig, word_count: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of one expression's features. Boxes are corners in fractions of the image.

    The detector's logits come in threes: the best on a candidate, inside it and around it.
    """
    count, windows = config.candidates, len(BOX_WINDOWS)
    return {
        "word_embeddings": (word_count, config.detector_width),
        "word_logits": (word_count, count, 6),  # the word's logits, then those of the bigram that it ends
        "word_best_logits": (word_count,),  # anywhere in the image
        "word_best_matches": (word_count, 3),  # the objectness, area and cosine of the proposal with that logit
        "expression_logits": (count, 3),
        "region_similarities": (count, windows),  # cosines to the expression's embedding
        "boxes": (count, 4),
        "objectness": (count,),
        "detector_embeddings": (count, config.detector_width),
        "region_embeddings": (count, config.region_width),  # the embedding of each box's central window
        "colors": (count, windows, COLOR_CHANNELS),
        "image_similarity": (1,),  # the cosine of the complete image to the expression's embedding
        "instance_boxes": (config.instance_candidates, 4),  # the best matches of the expression's subject, in order
        "instance_features": (config.instance_candidates, INSTANCE_FEATURE_COUNT),
        "number": (1,),  # a `grammar.Number`
    }


def cast_features(features: Arrays) -> Arrays:
    """Return `features` in the dtypes of the cache. Prediction rounds them too, so that it sees the same values."""
    return {name: np.asarray(values, _FEATURE_DTYPES.get(name, np.float16)) for name, values in features.items()}


def pad_features(features: Arrays, word_count: int = MAX_WORDS) -> Arrays:
    """Truncate or pad the word features to `word_count`, and add the masks of the valid words and candidates."""
    padded = dict(features)
    for name in (name for name in features if name.startswith("word_")):
        values = features[name][:word_count]
        padded[name] = np.zeros((word_count, *values.shape[1:]), values.dtype)
        padded[name][: len(values)] = values
    word_mask = np.arange(word_count) < len(features["word_logits"])
    return padded | {"word_mask": word_mask, "candidate_mask": np.ones(len(features["boxes"]), bool)}


def make_zero_features(config: CascadeConfig) -> Arrays:
    """Return the features of an expression of one word, all zero."""
    shapes = get_feature_shapes(config, word_count=1)
    return cast_features({name: np.zeros(shape) for name, shape in shapes.items()})


def mirror_boxes(boxes: np.ndarray) -> np.ndarray:
    """Return boxes [..., 4] as they lie in the horizontally flipped image."""
    return np.stack([1 - boxes[..., 2], boxes[..., 1], 1 - boxes[..., 0], boxes[..., 3]], axis=-1)


def make_targets(features: Arrays, target_boxes: np.ndarray, config: CascadeConfig, rng: np.random.Generator) -> Arrays:
    """Return the augmented and padded `features`, with the labels for zero or more `target_boxes` [n, 4].

    The labels are `target_count`, `candidate_ious` [K] with the closest target, and `is_instance` [M]. The example can
    be flipped only if `features` has `mirrored_word_embeddings`.
    """
    recipe, features, target_boxes = config.recipe, dict(features), target_boxes.astype(np.float32)
    ious = compute_iou(features["boxes"][:, None], target_boxes).max(1, initial=0)
    labels = {
        "target_count": np.int32(len(target_boxes)),
        "candidate_ious": ious,
        "is_instance": match_instances(features["instance_boxes"], target_boxes),
    }
    mirrored_embeddings = features.pop("mirrored_word_embeddings", None)
    if mirrored_embeddings is not None and rng.random() < recipe.flip_probability:
        features |= {name: mirror_boxes(features[name]) for name in ("boxes", "instance_boxes")}
        features["word_embeddings"] = mirrored_embeddings
    targets = pad_features(features, recipe.max_words) | labels
    if rng.random() < recipe.target_drop_probability:
        targets["candidate_mask"] = ious < MATCH_IOU / 2
    return targets


def normalize_expression(expression: str, config: CascadeConfig) -> str:
    """Return the text that the networks read for `expression`, in training and in prediction."""
    return quantify_plural(expression) if config.verifiers else expression


def list_distinct_queries(expression: str, config: CascadeConfig) -> tuple[list[str], np.ndarray]:
    """Return the texts that the detector embeds, and the index of each query of `make_queries` and of the subject."""
    words = split_words(normalize_expression(expression, config))
    subject = parse_subject(split_words(expression))
    texts, indices = np.unique([*make_queries(words), subject.text], return_inverse=True)
    return texts.tolist(), indices


def get_cache_key(record: Record, expression: str, config: CascadeConfig) -> str:
    """Return a hash of the content that an expression's features depend on, besides the extractor."""
    return hashlib.sha256(record.content_hash + normalize_expression(expression, config).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class CascadeProcessor:
    """Builds training batches from cached features alone. Without a `cache`, the features are zero."""

    config: CascadeConfig
    cache: FeatureCache | None = None
    trains_presence: bool = True  # whether the training set has an expression without a target
    trains_plurals: bool = True  # whether it has one with several targets
    max_text_tokens: int = MAX_WORDS
    reads_images: bool = False

    def check_dataset(self, dataset: Dataset) -> None:
        """Accept any dataset, since cascade trains on boxes alone."""

    def format_prompt(self, expression: str) -> str:
        return expression.lower()

    def fits_word_limit(self, expression: str) -> bool:
        return True

    def preprocess_image(self, image: Image.Image, *, training: bool = False) -> Arrays:
        return {}

    def get_target_length(self, summaries: Sequence[ExampleSummary]) -> int:
        return 0

    def make_targets(self, example: Example, length: int, rng: np.random.Generator) -> Arrays:
        if self.config.recipe.train_adapter:
            raise UserError("model.recipe.train_adapter cannot be planned, because its batches need the feature cache")
        record = example.record
        key = get_cache_key(record, example.expression, self.config)
        features = self.cache.read(key) if self.cache else make_zero_features(self.config)
        target_boxes = np.reshape([target.box for target in example.targets], (-1, 4))
        targets = make_targets(features, target_boxes / ((record.width, record.height) * 2), self.config, rng)
        flags = {"trains_presence": np.bool(self.trains_presence), "trains_plurals": np.bool(self.trains_plurals)}
        return targets | flags
