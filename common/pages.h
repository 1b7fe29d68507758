/* Transparent huge pages. */
#ifndef THRONG_COMMON_PAGES_H
#define THRONG_COMMON_PAGES_H

#include <stddef.h>
#include <sys/mman.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

enum { PAGES_HUGE_BYTES = 2 << 20 };

/* Collapses the `bytes` bytes at `start` into huge pages synchronously. Before Linux 6.1, khugepaged may do so
 * later. */
static inline void pages_collapse_to_huge(void *start, size_t bytes) {
    madvise(start, bytes, MADV_HUGEPAGE);
    madvise(start, bytes, MADV_COLLAPSE);
}

#endif
