"""The depths of a core's queues and pipelines, which its Verilog and the timing pass both take."""

CODE_BANKS = 4
SIGNALS_AHEAD = 8  # that a sequencer holds for instructions that are not yet done
WRAP_CYCLES = 8  # to take a number modulo a length that is no power of two
PICK_CYCLES = 3  # for a GATHER to read an index, and turn it into an address
VECTOR_LATENCY_CYCLES = 4  # from a beat's last read to its write
TURN_CYCLES = 7  # from the end of one of the host's instructions until the next has its turn
DIVIDE_CYCLES = 16  # for a quotient of 64 bits
SCALE_BITS = 30  # of the fraction by which an analog column's gain is undone
SCALES_FOR_EACH_COLUMN = 16  # since rectangles lie above one another
