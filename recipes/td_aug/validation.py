"""Validation and repair of a dataset, before any of TD-Aug's stages."""

from recipes.configs.td_aug import PixelsConfig, TDAugConfig
from recipes.td_aug.components import BUILT_IN, Components
from recipes.td_aug.preprocessor import make_preprocessor
from toolkit.data import Trajectories
from toolkit.data.scales import has_discrete_actions, remove_observation_spikes, repair_actions
from toolkit.errors import require
from toolkit.nn import FRAME_SHAPE
from toolkit.run import print_on_primary


def check_data(config: TDAugConfig, data: Trajectories, components: Components = BUILT_IN) -> None:
    """Check that TD-Aug can train on a dataset.

    Args:
        config: The method's settings.
        data: The raw dataset.
        components: Factories that replace the built-in parts.

    Raises:
        InputError: Its shapes or episode lengths are incompatible with `config`.
    """
    shape, columns = data.observations.shape[1:], config.goal_columns
    if data.has_frames:
        require(isinstance(config, PixelsConfig), "frames need a PixelsConfig, for its autoencoder")
        require(shape == FRAME_SHAPE, f"frames must be shaped {FRAME_SHAPE}, not {shape}")
        require(columns is None, "goal_columns need vectors, not frames")
    require(max(columns or [0]) < shape[0], f"goal_columns must be below {shape[0]}, a row's size")
    preprocessor = make_preprocessor(config, data.spec, components=components)
    if preprocessor.features is not None:
        require(not data.has_frames, "policy_features need vectors, not frames")
        preprocessor.get_input_sizes(shape[0])  # it may reject the shape
        # A goal's offset from the state would leak the positive pair to a contrastive critic.
        require(
            config.learner == "gcfbc", f"policy_features are not for --learner {config.learner}"
        )
        require(
            config.policy.unguided_radius == config.policy.blur == 0,
            "policy_features need policy.unguided_radius and policy.blur to be 0",
        )
    require(data.longest >= config.chunk, f"no episode is long enough for {config.chunk} actions")


def check_components(config: TDAugConfig, data: Trajectories, components: Components) -> None:
    """Check that training would use every component that is set.

    Args:
        config: The method's settings.
        data: The raw dataset.
        components: Factories that replace the built-in parts.

    Raises:
        InputError: A component would be unused with `config` and `data`.
    """
    has_flow_policy = config.learner == "gcfbc"
    has_state_flow = config.has_horizon_model or config.augment == "dynamics"
    last_stage = getattr(config, config.last_stage)
    components.check_used(
        {
            "policy_field": has_flow_policy,
            "policy_integrator": has_flow_policy,
            "observation_encoder": has_flow_policy,
            "horizon_field": has_state_flow,
            "horizon_integrator": has_state_flow,
            "horizon_objective": config.has_horizon_model,
            "prior_field": config.needs_prior,
            "prior_integrator": config.needs_prior,
            "goal_source": last_stage.imagined_fraction != 0,
            "frame_encoder": data.has_frames,
        }
    )


def repair_data(
    config: TDAugConfig, data: Trajectories, held_out: Trajectories | None
) -> tuple[Trajectories, Trajectories | None]:
    """Keep outliers and padding out of the scales that the stages measure.

    Args:
        config: Its `outliers` rule applies.
        data: The training data.
        held_out: Any validation data.

    Returns:
        Both, repaired.
    """
    require(
        config.continuous_actions or not has_discrete_actions(data),
        "the actions are small non-negative integers, like the class labels of discrete actions, "
        "and TD-Aug needs continuous ones. If they are quantities, pass --continuous-actions",
    )
    data, clipped_count = repair_actions(data, config.outliers)
    held_out_rule = "keep" if config.outliers == "keep" else "clip"
    held_out = held_out and repair_actions(held_out, held_out_rule)[0]
    if clipped_count:
        print_on_primary(f"Clipped {clipped_count:,} outlying actions to the range of the rest")
    if config.outliers != "keep" and not data.has_frames:
        data, removed_count = remove_observation_spikes(data)
        held_out = held_out and remove_observation_spikes(held_out)[0]
        if removed_count:
            print_on_primary(
                f"Removed {removed_count:,} rows whose observation is an outlier or padding"
            )
    return data, held_out
