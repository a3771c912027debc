"""BERT and RoBERTa, which differ only in their configs."""

import flax.linen as nn
import jax

from ...layers.activations import gelu
from ...layers.attention import Attention
from ...layers.dropout import apply_dropout
from ...layers.linear import Linear
from ...layers.normalization import LayerNorm
from ...layers.transforms import apply_remat
from ...ops.attention import make_key_bias
from .config import BertConfig

EMBEDDING_INIT = nn.initializers.normal(0.02)


class BertLayer(nn.Module):
    """Self-attention and an MLP, each followed by a layer norm."""

    config: BertConfig
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, token_mask: jax.Array) -> jax.Array:
        """Update `x` [batch, tokens, width]. `token_mask`, bool [batch, tokens], is false at padding."""
        config = self.config
        attention = Attention(config.width, config.heads, self.dropout, name="attention")
        update = attention(x, bias=make_key_bias(token_mask))
        x = LayerNorm(config.epsilon, name="attention_norm")(x + apply_dropout(self, update, self.dropout))
        update = Linear(config.width, name="fc2")(gelu(Linear(config.mlp_width, name="fc1")(x)))
        return LayerNorm(config.epsilon, name="mlp_norm")(x + apply_dropout(self, update, self.dropout))


class Bert(nn.Module):
    """The embeddings and the encoder layers, without a pooler or a task head."""

    config: BertConfig
    dropout: float = 0.0
    remat: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array, token_mask: jax.Array) -> jax.Array:
        """Map right-padded `tokens` and `token_mask`, both [batch, tokens], to the states [batch, tokens, width]."""
        config = self.config
        word_table = self.param("words", EMBEDDING_INIT, (config.vocab_size, config.width))
        position_table = self.param("positions", EMBEDDING_INIT, (config.positions, config.width))
        segment_table = self.param("segments", EMBEDDING_INIT, (config.segments, config.width))
        x = word_table[tokens] + position_table[config.first_position :][: tokens.shape[1]] + segment_table[0]
        x = apply_dropout(self, LayerNorm(config.epsilon, name="embedding_norm")(x), self.dropout)
        layer_type = apply_remat(BertLayer, self.remat)
        for index in range(config.layers):
            x = layer_type(config, self.dropout, name=f"layer{index}")(x, token_mask)
        return x
