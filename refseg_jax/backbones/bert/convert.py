"""Conversion of BERT and RoBERTa checkpoints."""

from typing import Any

from ...errors import UserError
from ...io.tensors import Renames, Tensors, count_layers, require_tensor
from .config import BertConfig

# To the names in transformers. Each pattern starts with ^, so that `scope_renames` can add a prefix to it.
LAYER_RENAMES: Renames = [
    (r"^attention\.(query|key|value)", r"attention.self.\1"),
    (r"^attention\.out\.", "attention.output.dense."),
    (r"^attention_norm", "attention.output.LayerNorm"),
    (r"^fc1", "intermediate.dense"),
    (r"^fc2", "output.dense"),
    (r"^mlp_norm", "output.LayerNorm"),
]
BERT_RENAMES: Renames = [
    (r"^words$", "embeddings.word_embeddings.weight"),
    (r"^positions$", "embeddings.position_embeddings.weight"),
    (r"^segments$", "embeddings.token_type_embeddings.weight"),
    (r"^embedding_norm", "embeddings.LayerNorm"),
    *[(rf"^layer(\d+)\.{old[1:]}", r"layer\1." + new.replace(r"\1", r"\2")) for old, new in LAYER_RENAMES],
    (r"^layer(\d+)", r"encoder.layer.\1"),
]


def infer_bert_settings(tensors: Tensors, prefix: str, origin: object, head_count: int | None = None) -> dict[str, Any]:
    """Return the `BertConfig` values of the BERT that `tensors` hold under `prefix`.

    No tensor's shape determines `head_count`. The default follows Google's models: heads of size 64, and at least 2.
    `origin` names the checkpoint in error messages.
    """

    def get_shape(name: str) -> tuple[int, ...]:
        return require_tensor(tensors, f"{prefix}{name}.weight", origin, ndim=2).shape

    vocab_size, width = get_shape("embeddings.word_embeddings")
    if head_count is not None and (head_count < 1 or width % head_count):
        raise UserError(f"{origin}: its BERT has width {width}, which is not divisible into {head_count} heads")
    return {
        "vocab_size": vocab_size,
        "width": width,
        "layers": count_layers(tensors, f"{prefix}encoder.layer."),
        "heads": head_count or max(2, width // 64),
        "mlp_width": get_shape("encoder.layer.0.intermediate.dense")[0],
        "positions": get_shape("embeddings.position_embeddings")[0],
        "segments": get_shape("embeddings.token_type_embeddings")[0],
    }


def convert_bert_config(hub_config: dict[str, Any]) -> BertConfig:
    """Convert the content of a transformers `config.json`."""
    activation, position_type = hub_config["hidden_act"], hub_config.get("position_embedding_type", "absolute")
    if (activation, position_type) != ("gelu", "absolute"):
        raise UserError(
            "a text encoder must have hidden_act 'gelu' and position_embedding_type 'absolute', "
            f"got {activation!r:.80} and {position_type!r:.80}"
        )
    return BertConfig(
        vocab_size=hub_config["vocab_size"],
        width=hub_config["hidden_size"],
        layers=hub_config["num_hidden_layers"],
        heads=hub_config["num_attention_heads"],
        mlp_width=hub_config["intermediate_size"],
        positions=hub_config["max_position_embeddings"],
        first_position=0 if hub_config["model_type"] == "bert" else hub_config["pad_token_id"] + 1,
        segments=hub_config["type_vocab_size"],
        epsilon=hub_config.get("layer_norm_eps", 1e-12),
    )
