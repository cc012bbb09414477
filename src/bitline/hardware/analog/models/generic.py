"""The model for a cell of no particular technology."""

from bitline.hardware.analog.device_model import DeviceModel


class Generic(DeviceModel):
    """These cells have only the errors that any model can be given, such as `programming_sigma`."""
