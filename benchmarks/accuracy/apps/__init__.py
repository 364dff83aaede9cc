"""Three apps for conversation suites. Each module is a tools file for `needle eval`."""
