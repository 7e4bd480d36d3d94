"""The CPU lowering: vector transposes within cache tiles."""
