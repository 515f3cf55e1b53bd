"""Golden arrays: making them with any Runner, approving them and replaying them."""
