"""Makes a project, and brings an older one up to date."""
