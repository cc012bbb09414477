/* All lies in the host's RAM, from address 0, where PicoRV32 starts. */
ENTRY(_start)
SECTIONS {
    .text 0 : { KEEP(*(.start)) *(.text .text.*) }
    .data : ALIGN(8) { *(.rodata .rodata.* .srodata .srodata.* .data .data.* .sdata .sdata.*) }
    /* The C library keeps errno for each thread, and there is one thread. */
    . = ALIGN(8);
    __thread_data = .;
    .tdata : { *(.tdata .tdata.*) }
    .tbss : { *(.tbss .tbss.*) }
    .bss (NOLOAD) : ALIGN(8) {
        __zero_start = .;
        . += SIZEOF(.tbss);
        *(.sbss .sbss.* .bss .bss.* COMMON)
        __zero_end = .;
    }
    .mailbox (NOLOAD) : ALIGN(8) { *(.mailbox) }
    .stack (NOLOAD) : ALIGN(16) { . += 4K; __stack_top = .; }
    /DISCARD/ : { *(.eh_frame) }
}
