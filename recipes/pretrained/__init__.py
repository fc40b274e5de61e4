"""Two small trained models.

`load_policy(MAZE)` is a TD-Aug policy for the large maze, and `load_agent(WIND)` a MetaBFM agent.
"""

from pathlib import Path

MAZE = Path(__file__).parent / "maze"
"""The directory of the policy."""
WIND = Path(__file__).parent / "wind"
"""The directory of the agent."""
