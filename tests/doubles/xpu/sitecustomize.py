"""Shows discovery the device files beside this one."""

from pathlib import Path

from launcher.devices import kunlun

kunlun.DEVICE_FILES = Path(__file__).parent / "dev"
