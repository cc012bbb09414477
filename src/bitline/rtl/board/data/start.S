/* From reset to main. The SPI master has written the code and the data where they belong. */
    .section .start, "ax"
    .global _start
_start:
    la sp, __stack_top
    la tp, __thread_data
    la a0, __zero_start
    la a1, __zero_end
    j 2f
1:  sw zero, (a0)
    addi a0, a0, 4
2:  bltu a0, a1, 1b
    call main
    ebreak
