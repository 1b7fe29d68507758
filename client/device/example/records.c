#include "records.h"

#include <string.h>

enum { RECORD_FORMAT = 1 };

struct record_header {
    uint8_t checksum[8];
    uint16_t format, size;
    uint32_t generation;
};

static bool compute_checksum(const struct record_header *header, const uint8_t *bytes, uint8_t checksum[32]) {
    const struct throng_device_bytes parts[] = {
        {(const uint8_t *)header + sizeof header->checksum, sizeof *header - sizeof header->checksum},
        {bytes, header->size}};
    return header->size <= PAGE_BYTES - sizeof *header && throng_device_sha256(checksum, parts, 2);
}

/* Returns the valid header with the highest generation, or a zeroed one if neither page is valid. A generation's parity
 * selects its page. */
static struct record_header find_newest_header(enum board_page first_page) {
    struct record_header newest = {0};
    for (enum board_page page = first_page; page < first_page + 2; page++) {
        struct record_header header;
        uint8_t checksum[32];
        memcpy(&header, board_flash(page), sizeof header);
        if (header.format == RECORD_FORMAT && header.generation > newest.generation &&
            compute_checksum(&header, board_flash(page) + sizeof header, checksum) &&
            memcmp(checksum, header.checksum, sizeof header.checksum) == 0)
            newest = header;
    }
    return newest;
}

struct throng_device_bytes record_read(enum board_page first_page) {
    struct record_header header = find_newest_header(first_page);
    return (struct throng_device_bytes){board_flash(first_page + header.generation % 2) + sizeof header, header.size};
}

bool record_write(enum board_page first_page, const void *bytes, size_t size) {
    struct record_header header = {
        .format = RECORD_FORMAT, .size = (uint16_t)size, .generation = find_newest_header(first_page).generation + 1};
    const struct throng_device_bytes parts[] = {{(const uint8_t *)&header, sizeof header}, {bytes, size}};
    uint8_t checksum[32];
    if (!compute_checksum(&header, bytes, checksum))
        return false;
    memcpy(header.checksum, checksum, sizeof header.checksum);
    board_flash_write(first_page + header.generation % 2, parts, 2);
    return find_newest_header(first_page).generation ==
           header.generation; /* a worn page may not hold what was written */
}
