"""Following one object through a video by associating the detector's proposals across frames, in NumPy.

The expression selects the object once. Afterwards it and its distractors each have a track, and each frame's detections
are assigned to the tracks by motion and appearance. Boxes are corners in fractions of the image.
"""

import dataclasses

import numpy as np

from ...structures.boxes import compute_iou, xyxy_to_cxcywh
from ..owlvit.proposals import score_proposals
from . import candidates
from .answers import Answer
from .features import ImageFeatures, TextFeatures
from .instances import MATCH_IOU, suppress_overlaps

MAX_DETECTIONS = 16  # in one frame
MAX_LOGIT_DROP = 2.0  # a detection's logit for the target's category is at most this far below the target's usual one
MAX_MISSED_FRAMES = 30  # a track is then deleted, unless it is the target's or a distractor's
MAX_LOST_DISTRACTORS = (
    32  # of the distractors that missed more frames, the most recent are kept, which bounds the memory
)
MAX_EXTRAPOLATED_FRAMES = 8  # a track without a detection keeps its velocity for this long
MAX_COST = 3.0  # of assigning a detection to a track
MAX_APPEARANCE_COST = 2.0  # of resuming the target's track at another position
UPDATE_RATE = 0.2  # of the moving averages of appearance and presence
# The expression overrides the track if it selects an object whose logit for its subject is this much higher, in this
# many consecutive frames. A position word does not affect that logit, so objects that swap positions do not qualify.
OVERRIDE_LOGIT_MARGIN, OVERRIDE_FRAMES = 1.5, 3


@dataclasses.dataclass
class Track:
    """One object's state. A detection is a track that has no history yet."""

    proposal_index: int  # in the last frame in which it was detected
    box: np.ndarray  # [4], in that frame
    embedding: np.ndarray  # the detector's, of unit length
    colors: np.ndarray  # [windows, channels]
    logit: float  # for the target's category
    velocity: np.ndarray | None = None  # [2], per frame
    missed_frames: int = 0
    is_distractor: bool = False  # whether it has been detected together with the target, and apart from it

    def predict_box(self) -> np.ndarray:
        """Return the expected box [4] in the next frame."""
        if self.velocity is None:
            return self.box
        return self.box + np.tile(self.velocity, 2) * min(self.missed_frames + 1, MAX_EXTRAPOLATED_FRAMES)

    def update(self, detection: Track) -> None:
        """Move the track to its `detection` in the next frame."""
        velocity = xyxy_to_cxcywh(detection.box - self.box)[:2] / (self.missed_frames + 1)
        self.velocity = velocity if self.velocity is None else 0.6 * self.velocity + 0.4 * velocity
        embedding = self.embedding + UPDATE_RATE * (detection.embedding - self.embedding)
        self.embedding = embedding / np.linalg.norm(embedding)
        self.colors = self.colors + UPDATE_RATE * (detection.colors - self.colors)
        self.logit += UPDATE_RATE * (detection.logit - self.logit)
        self.proposal_index, self.box, self.missed_frames = detection.proposal_index, detection.box, 0


def compute_appearance_cost(track: Track, detection: Track) -> float:
    """Return a distance between the embeddings and the colours of two objects. It is under 1 for the same object."""
    color_distance = np.abs(track.colors - detection.colors).sum(-1).mean()
    return float(4 * (1 - np.vecdot(track.embedding, detection.embedding)) + color_distance)


def compute_assignment_cost(track: Track, detection: Track) -> float:
    """Return the cost of `detection` as the next position of `track`, from its motion, size, appearance and score."""
    expected, actual = xyxy_to_cxcywh(track.predict_box()), xyxy_to_cxcywh(detection.box)
    distance = np.linalg.norm((actual[:2] - expected[:2]) / ((expected[2:] + actual[2:]) / 2 + 0.05))
    size_change = np.abs(np.log((actual[2:] + 0.01) / (expected[2:] + 0.01))).sum()
    logit_drop = max(track.logit - detection.logit, 0)
    age_cost = 0.1 * min(track.missed_frames, 5)  # so a current track has priority over a stale one
    return float(2 * distance + 0.5 * size_change + 0.3 * logit_drop + age_cost) + compute_appearance_cost(
        track, detection
    )


class ObjectTracker:
    """Converts one expression's answers in consecutive frames to answers that stay on one object."""

    def __init__(self, presence_threshold: float) -> None:
        self._presence_threshold = presence_threshold
        self._tracks: list[Track] = []  # the first is the target's; empty until the expression is found
        self._category_index = 0  # the query that matches the target best: the subject, or else a common noun
        self._score = 0.0  # of the answer that selected the target
        self._subject_logit = 0.0  # the target's, in the last frame in which it was detected
        self._mean_presence = 1.0
        self._override_frames = 0

    def track_frame(self, image: ImageFeatures, text: TextFeatures, answer: Answer) -> Answer:
        """Return `answer` for the next frame, with the tracked object's box, or not `found` if it is out of view."""
        logits = np.concatenate([score_proposals(image.proposals, text.query_embeddings[-1:]), image.noun_logits], 1)
        chosen_index = int(compute_iou(image.proposals.boxes, answer.boxes[0]).argmax())
        presence = 1.0 if answer.presence is None else answer.presence
        self._mean_presence += UPDATE_RATE * (presence - self._mean_presence)
        if self._tracks:
            self._assign_detections(_detect_objects(image, logits[:, self._category_index], self._tracks[0].logit))
            if answer.found and self._tracks[0].missed_frames:
                self._resume_target(*_describe_proposals(image, logits[:, self._category_index], [chosen_index]))
            self._count_override(answer.found, logits[:, 0], chosen_index)
        if answer.found and (not self._tracks or self._override_frames >= OVERRIDE_FRAMES):
            self._select_target(image, logits, chosen_index)
            self._score, self._mean_presence = float(answer.scores[0]), presence
        if not self._tracks or self._tracks[0].missed_frames or self._mean_presence < self._presence_threshold / 2:
            return answer._replace(boxes=answer.boxes[:1], scores=answer.scores[:1], found=False)
        return answer._replace(boxes=self._tracks[0].box[None], scores=np.array([self._score]), found=True)

    def _select_target(self, image: ImageFeatures, logits: np.ndarray, index: int) -> None:
        self._category_index, self._override_frames = int(logits[index].argmax()), 0
        category_logits, self._subject_logit = logits[:, self._category_index], logits[index, 0]
        [target] = _describe_proposals(image, category_logits, [index])
        detections = _detect_objects(image, category_logits, target.logit)
        self._tracks = [target, *(other for other in detections if compute_iou(other.box, target.box) < MATCH_IOU)]
        self._mark_distractors()

    def _assign_detections(self, detections: list[Track]) -> None:
        """Update the tracks with the cheapest assignment, and start a track for each other detection."""
        from scipy.optimize import linear_sum_assignment  # slow to import, and needed only for videos

        costs = np.array([[compute_assignment_cost(track, other) for other in detections] for track in self._tracks])
        pairs = zip(*linear_sum_assignment(costs.clip(max=MAX_COST)), strict=True)
        assignment = {row: column for row, column in pairs if costs[row, column] < MAX_COST}
        for row, track in enumerate(self._tracks):
            if row in assignment:
                track.update(detections[assignment[row]])
            else:
                track.missed_frames += 1
        target, *others = self._tracks
        others += [detection for column, detection in enumerate(detections) if column not in assignment.values()]
        self._tracks = [target, *_prune_tracks(others)]
        self._mark_distractors()

    def _mark_distractors(self) -> None:
        target, *others = self._tracks
        for track in others:
            if not (target.missed_frames or track.missed_frames) and compute_iou(track.box, target.box) < 0.1:
                track.is_distractor = True

    def _resume_target(self, chosen: Track) -> None:
        """Move the lost target to the expression's `chosen` object, if it looks the same and is not a distractor."""
        target, *others = self._tracks
        owners = [track for track in others if not track.missed_frames and compute_iou(track.box, chosen.box) > 0.3]
        cost = compute_appearance_cost(target, chosen)
        # A distractor that was out of view may reappear at any position, so only its appearance identifies it.
        is_distractor = any(track.is_distractor for track in owners) or any(
            track.is_distractor and track.missed_frames and compute_appearance_cost(track, chosen) < cost
            for track in others
        )
        if not is_distractor and cost < MAX_APPEARANCE_COST:
            self._tracks = [chosen, *(track for track in others if not any(track is owner for owner in owners))]

    def _count_override(self, found: bool, subject_logits: np.ndarray, chosen_index: int) -> None:
        """Count the consecutive frames in which the expression finds a far better match than the target."""
        target = self._tracks[0]
        if not target.missed_frames:
            self._subject_logit = subject_logits[target.proposal_index]
        is_better = found and subject_logits[chosen_index] > self._subject_logit + OVERRIDE_LOGIT_MARGIN
        self._override_frames = self._override_frames + 1 if is_better else 0


def _prune_tracks(tracks: list[Track]) -> list[Track]:
    """Return the `tracks` that were detected recently, and up to `MAX_LOST_DISTRACTORS` of the other distractors."""
    recent_tracks = [track for track in tracks if track.missed_frames <= MAX_MISSED_FRAMES]
    lost_distractors = [track for track in tracks if track.missed_frames > MAX_MISSED_FRAMES and track.is_distractor]
    return recent_tracks + sorted(lost_distractors, key=lambda track: track.missed_frames)[:MAX_LOST_DISTRACTORS]


def _detect_objects(image: ImageFeatures, logits: np.ndarray, target_logit: float) -> list[Track]:
    """Return the distinct proposals whose `logits` [P] are not far below `target_logit`."""
    indices = np.argsort(-logits, kind="stable")[: 4 * MAX_DETECTIONS]
    indices = indices[logits[indices] >= target_logit - MAX_LOGIT_DROP]
    indices = indices[suppress_overlaps(image.proposals.boxes[indices], MATCH_IOU)[:MAX_DETECTIONS]]
    return _describe_proposals(image, logits, indices.tolist())


def _describe_proposals(image: ImageFeatures, logits: np.ndarray, indices: list[int]) -> list[Track]:
    if not indices:
        return []
    boxes, embeddings = image.proposals.boxes[indices], image.proposals.embeddings[indices]
    colors = candidates.compute_window_weights(boxes, candidates.COLOR_GRID_SIZE) @ image.color_map
    return list(
        map(Track, indices, boxes.astype(np.float64), embeddings, colors, logits[indices].tolist(), strict=True)
    )
