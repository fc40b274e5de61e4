"""Layers, embeddings and sequence models. Modules take one example: `vmap` them over a batch."""

from toolkit.nn.autoencoder import FRAME_SHAPE, Autoencoder, Decoder, Encoder
from toolkit.nn.embeddings import (
    Standardizer,
    embed_sinusoidal,
    fourier_features,
    symlog,
    tile_features,
    to_sphere,
)
from toolkit.nn.gradients import stop_gradient
from toolkit.nn.layers import (
    MLP,
    Activation,
    LayerNorm,
    Linear,
    NormalizedMLP,
    mish,
    normalize,
    with_precision,
)
from toolkit.nn.lookup import Lookup
from toolkit.nn.moments import RunningMoments
from toolkit.nn.pooling import Pooling
from toolkit.nn.sequence import GRU, AbstractSequenceModel, AbstractStream, FeedForward
from toolkit.nn.transformer import Transformer

__all__ = [
    "FRAME_SHAPE",
    "GRU",
    "MLP",
    "AbstractSequenceModel",
    "AbstractStream",
    "Activation",
    "Autoencoder",
    "Decoder",
    "Encoder",
    "FeedForward",
    "LayerNorm",
    "Linear",
    "Lookup",
    "NormalizedMLP",
    "Pooling",
    "RunningMoments",
    "Standardizer",
    "Transformer",
    "embed_sinusoidal",
    "fourier_features",
    "mish",
    "normalize",
    "stop_gradient",
    "symlog",
    "tile_features",
    "to_sphere",
    "with_precision",
]
