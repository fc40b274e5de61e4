"""Experience: fixed trajectories, a replay of whole trials, and motion capture."""

from toolkit.data.demonstrations import load_trials, split_into_trials
from toolkit.data.files import find_observation_layout
from toolkit.data.motion import Motion
from toolkit.data.motion_files import load_motion, load_motions
from toolkit.data.observation_parts import ObservationLayout
from toolkit.data.replay import Replay, TimeStep
from toolkit.data.scales import fit_action_normalizer
from toolkit.data.spec import EnvironmentSpec
from toolkit.data.stochastic_transitions import find_gambles
from toolkit.data.trajectories import Trajectories

__all__ = [
    "EnvironmentSpec",
    "Motion",
    "ObservationLayout",
    "Replay",
    "TimeStep",
    "Trajectories",
    "find_gambles",
    "find_observation_layout",
    "fit_action_normalizer",
    "load_motion",
    "load_motions",
    "load_trials",
    "split_into_trials",
]
