"""Presets, experiment scripts and the ppo-mx command."""
