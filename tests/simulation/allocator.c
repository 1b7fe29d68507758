#include "tests/simulation/allocator.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { MAX_LIVE_ALLOCATIONS = 4096 };

void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size);
void *__real_aligned_alloc(size_t alignment, size_t size);
void __real_free(void *memory);
void *__real_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset);
int __real_munmap(void *address, size_t size);

static _Thread_local enum side thread_side;
static enum side failing_side;
static atomic_uint countdown;
static atomic_bool failed;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *live_allocations[MAX_LIVE_ALLOCATIONS];
static size_t live_count;

void allocator_set_side(enum side side) {
    thread_side = side;
}

void allocator_schedule_failure(enum side side, unsigned allocation_number) {
    failing_side = side;
    countdown = allocation_number;
}

bool allocator_has_failed(void) {
    return failed;
}

size_t allocator_get_live_count(void) {
    return live_count;
}

static bool should_fail(void) {
    if (thread_side != failing_side || atomic_fetch_sub(&countdown, 1) != 1)
        return false;
    errno = ENOMEM;
    failed = true;
    return true;
}

static void *track_allocation(void *memory) {
    pthread_mutex_lock(&lock);
    if (memory == NULL || memory == MAP_FAILED || live_count == MAX_LIVE_ALLOCATIONS)
        abort();
    live_allocations[live_count++] = memory;
    pthread_mutex_unlock(&lock);
    return memory;
}

static void *untrack_allocation(void *memory) {
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < live_count; i++)
        if (live_allocations[i] == memory)
            live_allocations[i] = live_allocations[--live_count];
    pthread_mutex_unlock(&lock);
    return memory;
}

void *__wrap_malloc(size_t size) {
    return should_fail() ? NULL : track_allocation(__real_malloc(size));
}

void *__wrap_calloc(size_t count, size_t size) {
    return should_fail() ? NULL : track_allocation(__real_calloc(count, size));
}

void *__wrap_realloc(void *memory, size_t size) {
    return should_fail() ? NULL : track_allocation(__real_realloc(untrack_allocation(memory), size));
}

void *__wrap_reallocarray(void *memory, size_t count, size_t size) {
    return __wrap_realloc(memory, count * size);
}

void *__wrap_aligned_alloc(size_t alignment, size_t size) {
    return should_fail() ? NULL : track_allocation(__real_aligned_alloc(alignment, size));
}

void __wrap_free(void *memory) {
    __real_free(untrack_allocation(memory));
}

void *__wrap_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset) {
    return should_fail() ? MAP_FAILED : track_allocation(__real_mmap(address, size, protection, flags, fd, offset));
}

int __wrap_munmap(void *address, size_t size) {
    return __real_munmap(untrack_allocation(address), size);
}
