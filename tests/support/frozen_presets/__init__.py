"""The tests' own presets, so that editing a shipped one fails no test."""
