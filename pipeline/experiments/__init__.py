"""Builds as DVC records them: listing experiments, and making many on Ray."""
