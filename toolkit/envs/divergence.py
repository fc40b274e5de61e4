"""Distinguish a simulator's rare NaN from a failure rate that would bias training or evaluation."""

from collections.abc import Sequence

from scipy.special import bdtrc

from toolkit.errors import DivergedError, InputError

MAX_DIVERGENCE_RATE = 0.02
SIGNIFICANCE = 5e-3
RECENT_SIGNIFICANCE = 1e-6  # smaller, since a run tests many overlapping intervals


class EnvironmentDivergedError(InputError, DivergedError):
    """An environment gives NaNs or infinities too often for a result to be valid."""


def check_divergence_rate(
    diverged_count: int, total_count: int, unit: str, significance: float = SIGNIFICANCE
) -> None:
    """Raise `EnvironmentDivergedError` if the rate of divergence is significantly above 2%.

    It is a one-sided binomial test, so one failure in a small sample passes. A sample in which
    everything diverged never does.

    Args:
        diverged_count: How many trials or episodes had a NaN, an infinity or `info["diverged"]`.
        total_count: How many were run.
        unit: What was counted, for the message, such as "evaluation trials".
        significance: The p-value below which it raises.
    """
    if diverged_count >= max(total_count, 1):
        raise _make_error(diverged_count, diverged_count, unit)
    _test_rate(diverged_count, total_count, unit, significance)


def check_divergence_history(
    diverged_counts: Sequence[float], total_counts: Sequence[float], unit: str
) -> None:
    """Apply the binomial test to a whole run, and to each interval that ends at its last record.

    The intervals detect a simulator that starts to fail late, once the policy has improved.

    Args:
        diverged_counts: The cumulative number of failures at each record. It may lag by a record.
        total_counts: The cumulative number of trials or episodes at each record.
        unit: What was counted, for the message.
    """
    if not diverged_counts:
        return
    diverged_count, total_count = diverged_counts[-1], total_counts[-1]
    _test_rate(round(diverged_count), round(total_count), unit, SIGNIFICANCE)
    for earlier_diverged, earlier_total in zip(diverged_counts[1:], total_counts, strict=False):
        counts = round(diverged_count - earlier_diverged), round(total_count - earlier_total)
        _test_rate(*counts, f"recent {unit}", RECENT_SIGNIFICANCE)


def _test_rate(diverged_count: int, total_count: int, unit: str, significance: float) -> None:
    if diverged_count <= 0:
        return
    total_count = max(total_count, diverged_count)
    if bdtrc(diverged_count - 1, total_count, MAX_DIVERGENCE_RATE) < significance:
        raise _make_error(diverged_count, total_count, unit)


def _make_error(diverged_count: int, total_count: int, unit: str) -> EnvironmentDivergedError:
    return EnvironmentDivergedError(
        f"the environment diverged to a non-finite value (NaN or infinity) in {diverged_count:,} "
        f"of {total_count:,} {unit} ({diverged_count / total_count:.0%}); the limit is "
        f"{MAX_DIVERGENCE_RATE:.0%}. Check its time step, action range and task parameters"
    )
