"""Inference of splits from the names of directories and files."""

import re
from collections.abc import Sequence

SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval", "evaluation", "holdout", "heldout"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# What a name may contain besides the split. With any other word, as in "test tubes", it does not name a split.
FILLER_PATTERN = re.compile(
    r"[\W\d_]|obj|data|(?:sub)?set|(?:auto)?split|images?|imgs?|photos?|labels?|annotations?|json|coco"
)


def infer_split(names: Sequence[str]) -> str | None:
    """Return the split of the last of `names` that gives one, as `valid`, `train2017` and `obj_train_data` do."""
    for name in reversed(names):
        if split := SPLIT_ALIASES.get(FILLER_PATTERN.sub("", name.lower())):
            return split
    return None
