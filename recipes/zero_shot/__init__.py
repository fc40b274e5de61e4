"""Zero-shot RL: learn without rewards, then solve a reward, reach a goal or track a motion."""

from recipes.zero_shot.agent import Agent, Policy
from recipes.zero_shot.algorithm import ZeroShot, load_agent, make_stage
from recipes.zero_shot.components import Components
from recipes.zero_shot.evaluation import adapt, returns, score_in_simulator, score_on_dataset
from recipes.zero_shot.experiment import run_experiment
from recipes.zero_shot.networks import Layout
from recipes.zero_shot.replay import Motions
from recipes.zero_shot.simulator import Simulator

__all__ = [
    "Agent",
    "Components",
    "Layout",
    "Motions",
    "Policy",
    "Simulator",
    "ZeroShot",
    "adapt",
    "load_agent",
    "make_stage",
    "returns",
    "run_experiment",
    "score_in_simulator",
    "score_on_dataset",
]
