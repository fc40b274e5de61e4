"""TD-Aug: behaviour cloning on goals that a geometric horizon model imagines."""

from recipes.td_aug.agent import Policy
from recipes.td_aug.algorithm import Agent, TDAug, train
from recipes.td_aug.baselines.stage import make_baseline_stage
from recipes.td_aug.cloning import policy_stage
from recipes.td_aug.components import Components
from recipes.td_aug.crl import crl_stage
from recipes.td_aug.evaluation import measure_goal_following
from recipes.td_aug.horizon_training import horizon_stage, make_imagined_goals, prior_stage
from recipes.td_aug.loading import (
    Horizon,
    load_autoencoder,
    load_horizon_model,
    load_policy,
    load_prior,
)
from recipes.td_aug.networks import make_objective
from recipes.td_aug.pixels import autoencoder_stage

__all__ = [
    "Agent",
    "Components",
    "Horizon",
    "Policy",
    "TDAug",
    "autoencoder_stage",
    "crl_stage",
    "horizon_stage",
    "load_autoencoder",
    "load_horizon_model",
    "load_policy",
    "load_prior",
    "make_baseline_stage",
    "make_imagined_goals",
    "make_objective",
    "measure_goal_following",
    "policy_stage",
    "prior_stage",
    "train",
]
