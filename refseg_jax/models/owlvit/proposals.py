"""OWL-ViT's outputs, on the host. This module does not import JAX."""

from typing import Any, NamedTuple

import numpy as np


class Proposals(NamedTuple):
    """The text-independent outputs for P patches, as JAX or NumPy arrays. Leading batch axes are allowed."""

    boxes: Any  # [P, 4]: corners in fractions of the image, not clipped
    features: Any  # [P, image width]
    embeddings: Any  # [P, text width], of unit length
    logit_shift: Any  # [P]
    logit_scale: Any  # [P]


def to_proposals(outputs: Proposals | dict[str, Any]) -> Proposals:
    """Return a network's `outputs` as `Proposals`. An export returns a dict, without the fields that are None."""
    return Proposals(*map(outputs.get, Proposals._fields)) if isinstance(outputs, dict) else outputs


def score_proposals(proposals: Proposals, queries: np.ndarray) -> np.ndarray:
    """Return the logits [P, Q] of one image's proposals for query embeddings [Q, text width], on the host."""
    # A matrix product would wake the BLAS threads, which then spin and halve the speed of the next call to XLA.
    cosines = np.vecdot(proposals.embeddings[:, None], queries)
    return (cosines + proposals.logit_shift[:, None]) * proposals.logit_scale[:, None]
