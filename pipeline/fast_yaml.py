"""PyYAML's safe loader: the one in C, ten times as fast, unless PyYAML was built without it."""

import yaml

YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
