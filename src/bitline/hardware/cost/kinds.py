"""The kinds of matrix unit, by their names in a chip file."""

from bitline.hardware.cost.analog import Analog
from bitline.hardware.cost.digital import Digital
from bitline.hardware.cost.matrix import MatrixUnit
from bitline.hardware.cost.systolic import Systolic

KINDS: dict[str, type[MatrixUnit]] = {"systolic": Systolic, "digital": Digital, "analog": Analog}
