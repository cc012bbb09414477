"""The device models by name. docs/analog.md gives the built-in equations and their sources."""

from bitline._base.entry_points import DEVICES, Registry
from bitline.hardware.analog.device_model import DeviceModel
from bitline.hardware.analog.models.flash import Flash
from bitline.hardware.analog.models.generic import Generic
from bitline.hardware.analog.models.pcm import Pcm
from bitline.hardware.analog.models.rram import Rram
from bitline.hardware.analog.models.table import Table

MODELS = Registry[DeviceModel](
    "device model",
    DEVICES,
    DeviceModel,
    {"generic": Generic, "pcm": Pcm, "rram": Rram, "flash": Flash, "table": Table},
)
