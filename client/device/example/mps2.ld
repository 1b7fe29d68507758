/* The sizes are those of a small microcontroller, not of this board, so that the link fails if the example outgrows one. */
MEMORY {
    CODE (rx) : ORIGIN = 0x00000000, LENGTH = 64K
    PAGES (rw) : ORIGIN = 0x00100000, LENGTH = 16K
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 16K
}

ENTRY(on_reset)

SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) . = ALIGN(4); } > CODE

    /* The stack comes first, so that an overflow faults instead of spoiling data. */
    .stack (NOLOAD) : { stack_bottom = .; . += 3K; stack_top = .; } > RAM
    .noinit (NOLOAD) : { *(.noinit) } > RAM
    .data : ALIGN(4) { data_start = .; *(.data*) . = ALIGN(4); data_end = .; } > RAM AT > CODE
    .bss (NOLOAD) : { *(.bss*) bss_end = .; } > RAM

    data_image = LOADADDR(.data);
    flash_pages = ORIGIN(PAGES);
    /DISCARD/ : { *(.ARM.exidx*) }
}
