"""PyYAML's safe loader: the faster one in C, unless PyYAML was built without it."""

import yaml

YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
