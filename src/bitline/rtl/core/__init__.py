"""The core's hardware, in Amaranth. `top` puts the blocks together."""
