"""`conf/` as Hydra composes it, in the same way as `dvc exp run`."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, MissingConfigException
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.errors import ConfigError
from pipeline.planning.nesting import Key, flatten
from pipeline.planning.params import config_files
from pipeline.planning.presets import DEFAULTS, GROUPS, preset_files
from pipeline.text.reading import check_size

Params = dict[str, Any]
LIMIT_MB = 1
_MOST_VALUES = 20_000  # in one file, with its aliases written out
_LATE_HEADER = re.compile(rb"\A(?:\xef\xbb\xbf)?\s*---\s+(?:#.*\s+)*?#\s*@package")


def compose_params(
    conf: Path, overrides: list[str], values: Mapping[Key, Any] | None = None
) -> tuple[Params, dict[str, str]]:
    """The resolved settings, and the option in force in each group. `values` are set after the overrides."""
    files = config_files(conf)
    for path in files:
        _check_extent(path)
    try:
        with initialize_config_dir(config_dir=str(conf.resolve()), version_base=None):
            config = compose("config", overrides, return_hydra_config=True)
            choices = {group: config.hydra.runtime.choices.get(group) for group in GROUPS}
            OmegaConf.set_struct(config, False)
            del config["hydra"]
            for key, value in (values or {}).items():
                OmegaConf.update(config, ".".join(key), value, merge=False)
            OmegaConf.resolve(config)
    except MissingConfigException as error:
        options = f"Options: {', '.join(error.options)}." if error.options else "Check the `defaults` lists."
        raise ConfigError(f"{conf} has no {error.missing_cfg_file}.yaml, nor is it a preset.", options) from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        for path in files:
            load_yaml(path)
        if "${hydra:" in str(error) or "HydraConfig" in str(error) or "interpolation type hydra" in str(error):
            raise ConfigError(
                f"{conf} uses ${{hydra:...}}, which is not available, since DVC composes the config.",
                "Write the value itself. A path starts at the project's root.",
            ) from error
        places = [f"{path}, line {number}" for path in files for number in _interpolations(path)]
        hint = f"Write a literal ${{x}} as \\${{x}}; see {'; '.join(places)}." if places else "Mend the file."
        raise ConfigError(f"{conf} cannot be composed: {error}".strip(), hint) from error
    recipe = preset_files(conf, "recipe").get(choices["recipe"])
    if recipe and _LATE_HEADER.search(recipe.read_bytes()):
        raise ConfigError(f"{recipe}: Hydra does not see `# @package` below `---`.", "Remove the `---` line.")
    return _plain(config), choices


def load_yaml(path: Path) -> Params:
    """One file, unresolved, with numbers read as Hydra reads them."""
    _check_extent(path)
    try:
        loaded = _plain(OmegaConf.load(path))
    except UnicodeDecodeError as error:
        line = path.read_bytes().count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: Hydra reads only UTF-8.", "Save the file as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: {error.problem}.", "Mend the YAML; indent with spaces.") from error
    except (OmegaConfBaseException, yaml.YAMLError, OSError) as error:
        raise ConfigError(f"{path}: {error}", "Mend the YAML. Write a literal ${x} as \\${x}.") from error
    if not isinstance(loaded, dict):
        raise ConfigError(f"{path} is a list.", "Write `key: value` lines.")
    return loaded


def dump_yaml(params: Params) -> str:
    return OmegaConf.to_yaml(OmegaConf.create(params))


def group_options(conf: Path, group: str) -> Iterator[tuple[str, Params]]:
    """Each option of a group, with its own values at their place in the whole config."""
    for name, path in preset_files(conf, group).items():
        try:
            values = load_yaml(path)
        except ConfigError:
            continue  # an option that is not in use may be broken
        yield name, values if group == "recipe" else {group: values}


def replaced_settings(conf: Path, choices: Mapping[str, str]) -> dict[str, str]:
    """The choices made in config.yaml that a preset after it replaces: by key, that preset. A recipe is meant to."""
    config = load_yaml(conf / "config.yaml")
    order = [next(iter(entry)) if isinstance(entry, dict) else entry for entry in config.get("defaults", [])]
    later = order[order.index("_self_") + 1 :] if "_self_" in order else []
    defaults = flatten(load_yaml(DEFAULTS))
    own = {key: value for key, value in flatten(config).items() if defaults.get(key, MISSING) != value}
    replaced: dict[str, str] = {}
    for group in (group for group in GROUPS if group in later and group != "recipe"):
        preset = flatten(dict(group_options(conf, group)).get(choices[group], {}))
        replaced |= {".".join(key): f"{group}={choices[group]}" for key in own if preset.get(key, own[key]) != own[key]}
    return replaced


def find_setting(conf: Path, dotted: str, params: Params) -> str | None:
    """The project's file and line that give a key its present value, if one does."""
    key = tuple(dotted.split("."))
    value = flatten(params).get(key)
    candidates = [(conf / "config.yaml", load_yaml(conf / "config.yaml"), key)]
    for group in GROUPS:
        own = key if group == "recipe" else key[1:]
        files = preset_files(conf, group)
        options = group_options(conf, group)
        candidates += [(files[name], values, own) for name, values in options if files[name].is_relative_to(conf)]
    for path, values, own in candidates:
        if key in (flat := flatten(values)) and flat[key] == value:
            node: Any = yaml.compose(path.read_bytes())
            for part in own:
                label, node = next(pair for pair in node.value if pair[0].value == part)
            return f"{path}, line {label.start_mark.line + 1}"
    return None


def _check_extent(path: Path) -> None:
    """A few lines of aliases can stand for more values than any machine holds."""
    check_size(path, LIMIT_MB)

    @cache
    def count(node: yaml.Node) -> int:
        if isinstance(node, yaml.MappingNode):
            return sum(count(value) for _, value in node.value) + 1
        return sum(map(count, node.value)) + 1 if isinstance(node, yaml.SequenceNode) else 1

    text = path.read_bytes()
    try:
        too_many = b"&" in text and count(yaml.compose(text)) > _MOST_VALUES
    except RecursionError:
        too_many = True
    except yaml.YAMLError:
        return  # loading it says where
    if too_many:
        raise ConfigError(f"{path}: its aliases stand for more than {_MOST_VALUES} values.", "Write the values out.")


def _plain(config: Any) -> Any:
    return OmegaConf.to_container(config, resolve=False)


def _interpolations(path: Path) -> list[int]:
    lines = path.read_text("utf-8").splitlines()
    return [number for number, line in enumerate(lines, 1) if "${" in line.partition(" #")[0].replace("\\${", "")]
