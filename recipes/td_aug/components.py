"""The parts of TD-Aug that a user can replace."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Array

from toolkit.flow import AbstractField, AbstractIntegrator
from toolkit.ghm import AbstractObjective
from toolkit.goals import AbstractGoals
from toolkit.run import AbstractComponents

FrameEncoder = Callable[[Array], Array]
PolicyFeatures = Callable[[Array, Array], tuple[Array, Array]]


@dataclass(frozen=True, kw_only=True)
class Components(AbstractComponents):
    """Factories that replace TD-Aug's built-in parts. Pass the same ones to train and to load.

    A factory is usually a class. Bind any further arguments with `functools.partial`.

    Attributes:
        policy_field: `(size, condition_size, *, key)` builds the policy's velocity field.
        horizon_field: The same for the horizon model, or for Dyn-Aug's one-step model.
        prior_field: The same for the action prior.
        policy_integrator: `(steps)` builds the policy's ODE solver, for `policy.flow_steps`.
        horizon_integrator: The same for the horizon model.
        prior_integrator: The same for the action prior.
        horizon_objective: `(discount)` builds the horizon model's objective. The discount is γ for
            one chunk of actions.
        goal_source: `(data, goals, *, key)` builds the source of the imagined goals. `data` is the
            preprocessed dataset. `goals` is the source that `augment` would give, or for
            "none", later states of the same episode. Goals have any `goal_columns` alone.
        observation_encoder: `(size, *, key)` builds a map from a standardised state to a vector of
            any length. It is trained with the flow policy, whose field reads its output instead of
            the state, and also of the goal if there are no `goal_columns`.
        policy_features: `()` builds a fixed map from an unnormalised state, and the goal's offset
            from it, to a pair of vectors. They are appended to the policy's state and goal inputs.
        frame_encoder: `(size, *, key)` builds a map from a uint8 frame to a latent state of that
            size. It replaces the encoder of the autoencoder, and those of Contrastive RL.
    """

    policy_field: Callable[..., AbstractField] | None = None
    horizon_field: Callable[..., AbstractField] | None = None
    prior_field: Callable[..., AbstractField] | None = None
    policy_integrator: Callable[[int], AbstractIntegrator] | None = None
    horizon_integrator: Callable[[int], AbstractIntegrator] | None = None
    prior_integrator: Callable[[int], AbstractIntegrator] | None = None
    horizon_objective: Callable[[float], AbstractObjective] | None = None
    goal_source: Callable[..., AbstractGoals] | None = None
    observation_encoder: Callable[..., Callable[[Array], Array]] | None = None
    policy_features: Callable[[], PolicyFeatures] | None = None
    frame_encoder: Callable[..., FrameEncoder] | None = None


BUILT_IN = Components()
