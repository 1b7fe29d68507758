#include "server/memory/budget.h"

#include <stdatomic.h>
#include <stdlib.h>

enum {
    BASE_BYTES = 12 << 20, /* code, libraries, stacks and the admin endpoint */
    MALLOC_OVERHEAD = 16,
};

static atomic_size_t limit_bytes, external_bytes, rejected_new_client_bytes, used_bytes = BASE_BYTES;

void budget_set_limit(size_t bytes) {
    limit_bytes = bytes;
}

size_t budget_get_limit(void) {
    return limit_bytes;
}

void budget_set_external_usage(size_t bytes) {
    external_bytes = bytes;
}

size_t budget_get_used(void) {
    return used_bytes + external_bytes;
}

size_t budget_get_rejected_bytes(void) {
    return rejected_new_client_bytes;
}

bool budget_has_headroom(enum alloc_priority priority) {
    return budget_get_used() <= limit_bytes / ALLOC_ESSENTIAL * priority;
}

bool budget_reserve(size_t bytes, enum alloc_priority priority) {
    used_bytes += bytes;
    if (budget_has_headroom(priority))
        return true;
    used_bytes -= bytes;
    if (priority == ALLOC_NEW_CLIENT)
        rejected_new_client_bytes = bytes;
    return false;
}

void budget_release(size_t bytes) {
    used_bytes -= bytes;
    if (rejected_new_client_bytes > 0 &&
        budget_get_used() + rejected_new_client_bytes <= limit_bytes / ALLOC_ESSENTIAL * ALLOC_OVER_SHARE)
        rejected_new_client_bytes = 0;
}

void *budget_alloc(size_t bytes, enum alloc_priority priority) {
    if (!budget_reserve(bytes + MALLOC_OVERHEAD, priority))
        return NULL;
    void *memory = malloc(bytes);
    if (memory == NULL)
        budget_release(bytes + MALLOC_OVERHEAD);
    return memory;
}

void budget_free(void *memory, size_t bytes) {
    if (memory != NULL)
        budget_release(bytes + MALLOC_OVERHEAD);
    free(memory);
}
