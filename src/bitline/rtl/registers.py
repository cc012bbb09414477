"""The core as its host's bus sees it: 32-bit words, whose top four address bits pick a region."""

from enum import IntEnum

from bitline.hardware.words.scope import OFFSET_BITS

REGION_SHIFT = OFFSET_BITS
QUEUE_BITS = 10  # of a word's number among QUEUES. The bits above them number the sequencer


class Region(IntEnum):
    """The host writes to all of these, and reads only CONTROL."""

    CONTROL = 0
    SHARED = 1
    REGISTER = 2
    CODE = 3  # a word's low 32 bits, after its others went to CODE_UPPER
    COUNTERS = 4  # with the number of launches, and the host's turn
    QUEUES = 5  # a queue's first word of code. Writing it starts the queue
    CELLS = 6  # a row of an array is written when its last byte comes
    SCALES = 7  # which undo the gains of analog columns


class Control(IntEnum):
    STATUS = 0  # has the bits of Status
    CYCLES = 1  # in which the core was busy. Writing clears it
    FINISHES = 2  # counts each queue's end of each inference
    HOST_STARTED = 3  # counts the host's instructions
    HOST_DONE = 4
    CODE_UPPER = 5


class Status(IntEnum):
    BUSY = 1  # some queue can go on
    FAULT = 2  # a GATHER's index lay beyond its table


def byte_address(region: Region, offset_bytes: int) -> int:
    return region << REGION_SHIFT | offset_bytes


def word_address(region: Region, number: int) -> int:
    return byte_address(region, 4 * number)
