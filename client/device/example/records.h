/* Atomic updates of a value in flash. Writes alternate between two pages, so the previous value survives a power
 * failure. */
#ifndef METER_RECORDS_H
#define METER_RECORDS_H

#include "board.h"

/* Returns the last completely written value in `first_page` and the page after it, as a pointer into flash. The result
 * is empty if there is none. */
struct throng_device_bytes record_read(enum board_page first_page);

/* Writes `size` bytes as the new value in `first_page` or the page after it. Returns false if they do not fit, or if
 * read-back verification fails. */
bool record_write(enum board_page first_page, const void *bytes, size_t size);

#endif
