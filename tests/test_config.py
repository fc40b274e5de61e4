"""The validator of configs, and the command line."""

from dataclasses import dataclass
from typing import Annotated, Literal

import pytest

from toolkit.cli import parse_arguments
from toolkit.config import Discount, LaunchOptions, Range, Widths
from toolkit.errors import InputError


@dataclass(frozen=True)
class NetworkConfig:
    hidden: Widths = (8, 8)
    discount: Discount | None = None


@dataclass(frozen=True, kw_only=True)
class ExampleConfig(LaunchOptions):
    kind: Literal["first", "second"] = "first"
    scale: Annotated[float, Range(0, 10, excludes="low")] = 1.0
    network: NetworkConfig = NetworkConfig()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--scale 0", "scale must be above 0 and at most 10; got 0.0"),
        ("--scale nan", "scale must be above 0 and at most 10; got nan"),
        ("--network.hidden 4 0", "network.hidden must be at least 1"),
        ("--network.discount 1", "network.discount must be at least 0 and below 1; got 1.0"),
        ("--seeds 257", "seeds must be at least 1 and at most 256; got 257"),
        ("--kind third", "--kind must be one of first, second; got 'third'"),
        ("--scale", "--scale requires a value"),
        ("--scale large", "--scale: .*'large'"),
        ("--scael 1", "unrecognized options: --scael"),
    ],
)
def test_parse_arguments_names_the_invalid_option(options, message, capsys):
    with pytest.raises(InputError, match=f"^{message}"):
        parse_arguments({"quick": ExampleConfig()}, options.split())
    assert not capsys.readouterr().err


def test_settings_omit_the_launch_options():
    config = ExampleConfig(scale=10, seeds=2, evaluate_only=True)
    run_config = config.get_run_config("directory", extra=1)
    assert run_config.settings.keys() == {"seed", "kind", "scale", "network", "extra"}
    assert (run_config.count, run_config.evaluate_only) == (2, True)
