"""What `--help` and the manual say of each setting. Defaults are read from the code that applies them."""

from collections import defaultdict
from collections.abc import Mapping

from launcher.settings.config import Config
from launcher.settings.rules import RULES, THREADS_PER_FRONT_END, WORKERS_PER_FRONT_END, Rule
from launcher.settings.speculation import SpeculativeConfig

_DEFAULT_MARK = " Default: "
_DEVICES = ("cpu", "gpu", "xpu")


def setting_help(name: str) -> str:
    """The setting's meaning, and then its default if it has one."""
    description, default = str(Config.model_fields[name].description), _describe_default(name)
    return f"{description}{_DEFAULT_MARK}{default}." if default else description


def split_help(text: str) -> tuple[str, str]:
    """The meaning and the default in any flag's help. The default is empty if the help gives none."""
    meaning, _, default = text.partition(_DEFAULT_MARK)
    return meaning, default.removesuffix(".")


def show_value(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, SpeculativeConfig):
        return f"method {value.method}"
    if isinstance(value, float):
        return f"{value:g}"
    return "" if value is None or value == [] else str(value)


def _describe_default(name: str) -> str:
    if rules := [rule for rule in RULES if rule.setting == name]:
        return _describe_rules(rules)
    if name == "api_server_count":
        workers = _by_device({device: f"{count} workers" for device, count in WORKERS_PER_FRONT_END.items()})
        most = f"one for every {THREADS_PER_FRONT_END} of the host's threads"
        return f"one for every {workers}, with at most {most}, and at least one"
    return show_value(Config.model_fields[name].default)


def _describe_rules(rules: list[Rule]) -> str:
    """Each device's usual value, and then the exceptions for a model or for a custom runner."""
    usual, exceptions = {}, []
    for device in _DEVICES:
        on_device = [rule for rule in rules if device in rule.devices]
        for_any_model = [rule for rule in on_device if not rule.model]
        usual[device] = show_value(for_any_model[0].value)
        for rule in on_device:
            if rule.model:
                exceptions.append(f"{show_value(rule.value)} for {rule.model} models on {device.upper()}")
        if for_any_model[0].needs_built_in_runner:
            other = next(rule for rule in for_any_model if not rule.needs_built_in_runner)
            exceptions.append(f"{show_value(other.value)} with a custom --runner on {device.upper()}")
    return f"{_by_device(usual)}, but {' and '.join(exceptions)}" if exceptions else _by_device(usual)


def _by_device(texts: Mapping[str, str]) -> str:
    """Such as "512 (CPU) or 2048 (GPU, XPU)". A text that all devices share stands alone."""
    devices = defaultdict(list)
    for device, text in texts.items():
        devices[text].append(device.upper())
    if len(devices) == 1:
        return next(iter(devices))
    return " or ".join(f"{text} ({', '.join(names)})" for text, names in devices.items())
