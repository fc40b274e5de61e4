"""Settings of the zero-shot method, which the walker and the humanoid share."""

from dataclasses import dataclass
from typing import Annotated, Literal

from toolkit.config import (
    UNRECORDED,
    Config,
    Count,
    Discount,
    Fraction,
    Positive,
    Precision,
    Range,
    Rate,
    Weight,
)
from toolkit.errors import require


@dataclass(frozen=True, kw_only=True)
class ContextConfig:
    """The context, which infers the dynamics from the trial so far."""

    size: Annotated[int, Range(1, 2**20)] = 6
    """Size of the context."""
    width: Annotated[int, Range(1, 2**20)] = 64
    """Width of the sequence model, and size of a state's embedding."""
    hidden: Annotated[int, Range(1, 2**20)] = 128
    """Width of the encoder and the dynamics models."""
    batch_trials: Annotated[int, Range(1, 2**20)] = 4
    """Whole trials in each update."""


@dataclass(frozen=True, kw_only=True)
class ZeroShotConfig(Config):
    """A behaviour foundation model in any environment. It is validated on construction."""

    bfm: Literal["fb", "td_jepa"] | None = "fb"
    """The successor-feature learner. With None, the agent is an explorer."""
    steps: Count = 10_000
    """Number of updates. Raise it to extend a finished run."""
    batch_size: Annotated[int, Range(2, 2**24)] = 256
    """Transitions in each update."""
    task_size: Count = 32
    """Size of z."""
    width: Annotated[int, Range(2, 2**24)] = 128
    """Width of the actor, the critics and the discriminator."""
    encoder_width: Count = 128
    """Width of the encoders."""
    discount: Discount = 0.98
    """γ."""
    orthonormality: Weight = 100.0
    """Weight of the features' orthonormality loss."""
    goal_fraction: Fraction = 0.5
    """Fraction of tasks that are goal states. The rest are random directions."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """The optimiser."""
    learning_rate: Positive = 3e-3
    """The peak learning rate."""
    anneal: bool = True
    """Lower the learning rate linearly to zero."""
    precision: Precision = "auto"
    """Precision of wide layers' matrix products. auto picks bfloat16 where it is faster."""
    target_rate: Rate = 0.02
    """Polyak averaging rate of the target networks, per update."""
    smoothing: Weight = 0.2
    """Standard deviation of the noise on the actions that the critics evaluate."""
    saturation: Weight = 1e-5
    """Weight of the actor's squared outputs before tanh."""
    landmarks: Annotated[int, Range(2, 2**24)] = 10_000
    """Observations that the agent keeps, to infer tasks from."""

    collect_trials: Count = 2
    """Online: trials collected at once."""
    trial_steps: Annotated[int, Range(2, 2**24)] = 1000
    """Online: steps in a trial. An episode that ends sooner is followed by another."""
    collect_every: Count = 500
    """Online: updates between collections."""
    collection_scale: Annotated[int | None, Range(1, 2**20), UNRECORDED] = None
    """Multiplies `collect_trials` and `collect_every`. None: 1 on a CPU, more on an accelerator."""
    replay_trials: Count = 1000
    """Online: trials that the replay holds."""
    action_noise: Weight = 0.6
    """Online: each trial's standard deviation of action noise, or ε if discrete, is up to this."""
    task_steps: Count = 200
    """Online: steps between new tasks."""
    curiosity: Weight = 0.0
    """Weight in the actor's loss of a critic of RND's bonus: Equation 1's α."""

    imitation: Weight = 0.0
    """Weight in the actor's loss of a critic of the motion discriminator's reward."""
    motion_fraction: Fraction = 0.6
    """Given motions, the fraction of tasks that are to track them."""
    pose_weight: Weight = 0.0
    """In those tasks, the weight of the actor's squared distance from the motion's pose."""
    history: Annotated[int, Range(0, 99)] = 0
    """Earlier observations and actions in the actor's input."""
    context_objective: Literal["forward", "latent"] | None = None
    """The context's objective: predicting changes of state, or the next embedding."""
    context: ContextConfig = ContextConfig()

    reward_fraction: Fraction = 0.0
    """Given training rewards, the fraction of tasks that are inferred from them (Appendix E.2)."""
    reward_weight: Weight = 0.0
    """Given training rewards, the weight of the features' error in fitting them (Appendix E.2)."""

    @property
    def bonus_weight(self) -> float:
        """The weight of the critic of a bonus, if there is one."""
        return self.curiosity + self.imitation

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.collect_trials <= self.replay_trials, "collect_trials exceeds replay_trials")
        require(not (self.curiosity and self.imitation), "use curiosity or imitation, not both")
        require(
            self.bfm or (self.curiosity and not self.reward_weight + self.reward_fraction),
            "without a bfm, the agent needs curiosity, and cannot use training rewards",
        )
