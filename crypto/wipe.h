/* Stack wiping: clears the round keys, hash keys and spilled registers that callees leave on the stack. */
#ifndef THRONG_CRYPTO_WIPE_H
#define THRONG_CRYPTO_WIPE_H

#include <sodium.h>
#include <stdint.h>

static __attribute__((noinline, unused)) uintptr_t stack_get_callee_frame(void) {
    __asm__ volatile("");
    return (uintptr_t)__builtin_frame_address(0);
}

/* Returns an address just below the caller's stack frame, including any spill slots. */
static inline __attribute__((always_inline)) uintptr_t stack_get_mark(void) {
    uintptr_t mark = stack_get_callee_frame();
    __asm__ volatile("" : "+r"(mark)); /* Prevents a tail call, which would run after the frame is popped. */
    return mark;
}

/* Reserves a stack margin, because the wiping function does not clear parts of its own frame. Make the calls that
 * handle secrets in a block that starts with this macro, which puts their frames below those parts, and call wipe_stack
 * after the block. */
#define WIPE_MARGIN                                                                                                    \
    uint8_t wipe_margin[wipe_get_margin_bytes()];                                                                      \
    __asm__ volatile("" : : "r"(wipe_margin) : "memory")

static inline size_t wipe_get_margin_bytes(void) {
    size_t bytes = 64;
    __asm__("" : "+r"(bytes)); /* Forces a VLA: a fixed-size array would stay allocated after its block. */
    return bytes;
}

/* Zeroes `bytes` bytes of stack below the caller's frame. */
static inline __attribute__((always_inline)) void wipe_stack(size_t bytes) {
    sodium_stackzero(bytes);
    __asm__ volatile(""); /* Prevents a tail call, which would shift the wiped range upwards. */
}

#endif
