"""The Run that users hold, and the engine's handles behind it."""
