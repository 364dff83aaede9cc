"""The actors that a coordinator sends work to. They install as `needle.workers`."""
