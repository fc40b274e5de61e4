"""Small typed Equinox blocks for reinforcement learning. Import each from its own module."""
