"""The mathematics: pure functions on pytrees, with no clock, config or file."""
