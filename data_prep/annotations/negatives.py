"""The selection of negatives: labels that an exhaustively labeled image lacks, which become absent expressions."""

import collections
import itertools
import random
import re
from collections.abc import Iterable

from .texts import escape_file_name, normalize_label

_DRAW_COUNT = 16  # random draws per image, after which the labels are taken in order of frequency


def _get_words(text: str) -> frozenset[str]:
    normalized_text = normalize_label(text)
    return frozenset(re.findall(r"[^\W_]+", normalized_text) or [normalized_text])


class LabelPool:
    """The labels that may become negatives. `labels` has each once for every image in which it occurs.

    A label is drawn in proportion to that count. Otherwise a rare label would nearly always be absent, and a model
    could learn the answer from the text alone.
    """

    def __init__(self, labels: Iterable[str]) -> None:
        counts = collections.Counter(labels)
        self._labels = sorted(counts, key=lambda label: (-counts[label], label))
        self._cumulative_counts = list(itertools.accumulate(counts[label] for label in self._labels))
        self._words = {label: _get_words(label) for label in self._labels}

    def __contains__(self, label: str) -> bool:
        return label in self._words

    def select_negatives(self, file_name: str, present_texts: Iterable[str], max_count: int) -> list[str]:
        """Return up to `max_count` labels that an image lacks. Its `file_name` seeds the selection.

        A label counts as present if one of `present_texts` has all of its words, as "red cup" has those of "cup".
        """
        if not self._labels:
            return []
        rng = random.Random(escape_file_name(file_name))
        drawn_labels = rng.choices(self._labels, cum_weights=self._cumulative_counts, k=_DRAW_COUNT)
        present_words = set(map(_get_words, present_texts))
        negatives: dict[frozenset[str], str] = {}  # by words, so that two spellings of a label count once
        for label in itertools.chain(drawn_labels, self._labels):
            if len(negatives) == max_count:
                break
            if not any(map(self._words[label].issubset, present_words)):
                negatives.setdefault(self._words[label], label)
        return list(negatives.values())
