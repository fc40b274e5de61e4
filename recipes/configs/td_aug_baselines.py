"""Settings of the value-based baselines of TD-Aug. The defaults are the `quick` preset."""

from dataclasses import dataclass
from typing import Annotated

from recipes.configs.td_aug_stages import TrainingConfig
from toolkit.config import (
    BatchSize,
    Count,
    Discount,
    Fraction,
    Positive,
    Precision,
    Range,
    Rate,
    Weight,
    Widths,
)


@dataclass(frozen=True, kw_only=True)
class BaselineConfig(TrainingConfig):
    """The value function and the actor, with --learner gciql, hiql or qrl."""

    steps: Count = 14_000
    """Number of updates. Raise it to extend a finished run."""
    batch_size: BatchSize = 256
    """Transitions in each update."""
    hidden: Widths = (96, 96, 96)
    """Widths of the hidden layers of every network."""
    learning_rate: Positive = 3e-3
    """The peak learning rate."""
    precision: Precision = "auto"
    """Precision of wide layers' matrix products. auto picks bfloat16 where it is faster."""
    discount: Discount = 0.99
    """γ of GCIQL and HIQL, per step."""
    target_rate: Rate = 0.1
    """Polyak averaging rate of their target networks, per update."""
    expectile: Annotated[float | None, Range(0.5, 1, excludes="high")] = None
    """τ of their expectile regression. None: 0.9 for GCIQL, and 0.7 for HIQL."""
    cloning: Weight | None = None
    """Weight of behaviour cloning in the actor's loss. None: 0.003 for GCIQL, 0.0003 for QRL."""
    inverse_temperature: Weight = 3.0
    """β of HIQL's advantage weights."""
    subgoal_steps: Count = 25
    """Steps from a state to HIQL's subgoal."""
    components: Count = 8
    """Components of QRL's quasimetric. Each takes eight numbers of the embedding."""
    imagined_fraction: Fraction = 0.25
    """α, the fraction of each batch that gets imagined goals."""
    pool: Annotated[int | None, Range(1, 10**8)] = 1_000_000
    """Precompute this many imagined goals, and reuse them. None samples new ones per batch."""
