"""SigLIP 2's tokenizer. This module does not import JAX."""

from sentencepiece import SentencePieceProcessor

from ...errors import UserError
from ...io import hub


def load_tokenizer(source: str) -> SentencePieceProcessor:
    """Load `tokenizer.model` of a Hub repository or a directory. Its `encode` appends the end token.

    It gives the same ids as `tokenizer.json`, which takes over a second to load.
    """
    path = hub.fetch_file(source, "tokenizer.model")
    try:
        return SentencePieceProcessor(str(path), add_eos=True)
    except (RuntimeError, OSError) as error:
        raise UserError(f"{path} is corrupt, or is not a SentencePiece model: {error}") from None
