"""Train a humanoid to track motion capture, under unobserved wind and gravity."""

import zlib
from functools import partial
from typing import Any

from recipes.configs.humanoid import FREE, PRESETS, HumanoidConfig
from toolkit.cli import launch

# The arrays of an `MjModel` that must not change within a run, besides the masses and joint ranges.
DYNAMICS = (
    *("body_pos", "body_inertia", "geom_size", "geom_pos", "jnt_axis", "jnt_stiffness"),
    *("dof_damping", "dof_armature", "dof_frictionloss", "key_qpos"),
    *("actuator_gainprm", "actuator_biasprm", "actuator_forcerange"),
)


def main(config: HumanoidConfig) -> dict[str, Any]:
    """Train or resume the humanoid, then evaluate its motion tracking.

    Args:
        config: The recipe's settings.

    Returns:
        The contents of results.json.
    """
    # These take seconds to import, so they are imported after argument validation.
    from recipes.zero_shot import run_experiment
    from recipes.zero_shot.tracking import (
        evaluate_splits,
        make_simulators,
        print_results,
        score_tracking,
    )
    from toolkit.data import load_motions
    from toolkit.envs import Humanoid, load_robot, sway
    from toolkit.run import fingerprint_arrays

    model = load_robot(config.model)
    joints = [model.joint(index).name for index in range(1, model.njnt)]
    clips = [sway(model)]
    if config.motions:
        clips = load_motions(config.motions, joints, config.motion_rate)
    robot = Humanoid(model, clips, config.episode_steps, config.all_bodies)
    splits = make_simulators(robot, config.episode_steps)

    # A run identifies its robot and motions by their contents, so the files may move.
    arrays = model.body_mass, model.jnt_range, *(clip.qpos for clip in clips)
    checksums = [zlib.crc32(array.round(4).tobytes()) for array in arrays]
    dynamics = [getattr(model, name) for name in DYNAMICS]
    results = run_experiment(
        config,
        splits["calm" if config.variant == "single" else "test"],
        config.directory,
        lambda run, agent, key: evaluate_splits(config, run.directory, agent, robot, splits, key),
        evaluate_fn=partial(score_tracking, config, robot, splits["calm"]),
        free=FREE,
        extra_settings={"contents": checksums},
        environment_fingerprints={"robot": fingerprint_arrays(dynamics)},
    )
    print_results(results)
    return results


if __name__ == "__main__":
    launch(main, PRESETS, __doc__)
