"""Conditional flow matching: velocity fields, their loss, and ODE integrators."""

from toolkit.flow.fields import AbstractField, MLPField
from toolkit.flow.film import FiLMField
from toolkit.flow.integrators import AbstractIntegrator, Euler, Midpoint, Velocity
from toolkit.flow.matching import flow_matching_loss, interpolate_straight_path

__all__ = [
    "AbstractField",
    "AbstractIntegrator",
    "Euler",
    "FiLMField",
    "MLPField",
    "Midpoint",
    "Velocity",
    "flow_matching_loss",
    "interpolate_straight_path",
]
