"""OpenVINO: a stateful IR for any CPU."""
