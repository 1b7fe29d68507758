/* LMDB does not validate its file, so a corrupt or truncated one raises SIGBUS, SIGSEGV or SIGFPE instead of returning
 * an error. The fault guard converts those signals into a return value. */
#ifndef THRONG_SERVER_STORE_ENGINE_LMDB_FAULT_GUARD_H
#define THRONG_SERVER_STORE_ENGINE_LMDB_FAULT_GUARD_H

#include <stdbool.h>

/* Runs `callback`. Returns false if it faulted or called fault_guard_escape; any state that it was changing must then
 * never be used again. Faults outside a guard reach the previously installed handlers. */
bool fault_guard_run(void (*callback)(void *context), void *context);

/* Jumps out of this thread's innermost fault_guard_run. Returns if there is none. */
void fault_guard_escape(void);

#endif
