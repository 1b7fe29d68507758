/* Intercepts the project's allocations with the linker's --wrap, to track live allocations and inject one failure.
 * Allocations inside libuv, LMDB and libc are not intercepted. Thread-safe. */
#ifndef THRONG_TESTS_SIMULATION_ALLOCATOR_H
#define THRONG_TESTS_SIMULATION_ALLOCATOR_H

#include <stdbool.h>
#include <stddef.h>

enum side { SIDE_RELAY, SIDE_LIBRARY };

/* Attributes this thread's later allocations to `side`. A new thread starts as SIDE_RELAY. */
void allocator_set_side(enum side side);

/* Makes allocation `allocation_number` of `side` fail, counting from 1. */
void allocator_schedule_failure(enum side side, unsigned allocation_number);

/* Returns whether the scheduled failure has been injected. */
bool allocator_has_failed(void);

/* Returns the number of allocations that have not been freed. */
size_t allocator_get_live_count(void);

#endif
