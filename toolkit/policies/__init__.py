"""Policies over actions in [−1, 1]."""

from toolkit.policies.categorical import (
    CategoricalPolicy,
    greedy_action_loss,
    list_action_codes,
    randomize_code,
    select_greedy_code,
)
from toolkit.policies.deterministic import DeterministicPolicy, add_clipped_noise
from toolkit.policies.flow import FlowPolicy
from toolkit.policies.gaussian import TanhGaussianPolicy
from toolkit.policies.prior import ActionPrior

__all__ = [
    "ActionPrior",
    "CategoricalPolicy",
    "DeterministicPolicy",
    "FlowPolicy",
    "TanhGaussianPolicy",
    "add_clipped_noise",
    "greedy_action_loss",
    "list_action_codes",
    "randomize_code",
    "select_greedy_code",
]
