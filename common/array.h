/* Heap arrays that grow geometrically. */
#ifndef THRONG_COMMON_ARRAY_H
#define THRONG_COMMON_ARRAY_H

#include <stdlib.h>

#include "common/bytes.h"

/* Makes the heap array `items` hold at least `required` elements, and updates `capacity`, a size_t that counts them.
 * Both are lvalues, and start as NULL and 0. False, with both unchanged, if allocation fails. Release it with free. */
#define ARRAY_RESERVE(items, capacity, required)                                                                       \
    array_reserve((void *)&(items), &(capacity), (required), sizeof(typeof(*(items))))

/* Implements ARRAY_RESERVE. `items_pointer` is the address of the array's pointer, which may have any object type. */
[[nodiscard]] static inline bool array_reserve(void *items_pointer, size_t *capacity, size_t required,
                                               size_t item_size) {
    if (required <= *capacity)
        return true;
    void *items;
    memcpy((void *)&items, items_pointer, sizeof items);
    size_t new_capacity = MAX(required, *capacity + MAX(*capacity, (size_t)8));
    if ((items = reallocarray(items, new_capacity, item_size)) == nullptr)
        return false;
    memcpy(items_pointer, (void *)&items, sizeof items);
    *capacity = new_capacity;
    return true;
}

#endif
