"""Geometric horizon models: generative models of the discounted future.

An objective draws `Targets` from trajectories, and one loss fits the model to them.
"""

from toolkit.ghm.consistency import TDHC, AtDiscount
from toolkit.ghm.dynamics import DynamicsModel
from toolkit.ghm.model import HorizonModel, horizon_loss
from toolkit.ghm.objectives import MC, MCHC, TD2, AbstractObjective, Targets, Term, sample_each

__all__ = [
    "MC",
    "MCHC",
    "TD2",
    "TDHC",
    "AbstractObjective",
    "AtDiscount",
    "DynamicsModel",
    "HorizonModel",
    "Targets",
    "Term",
    "horizon_loss",
    "sample_each",
]
