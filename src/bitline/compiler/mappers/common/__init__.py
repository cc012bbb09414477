"""What all mappers share: tiles, buffers, rings, and running layers one by one."""
