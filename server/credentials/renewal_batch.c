#include "server/credentials/renewal_batch.h"

#include "common/bytes.h"

enum { SEQUENCE_OFFSET = 0, DIGEST_OFFSET = 8, LENGTH_OFFSET = 16 };

size_t renewal_batch_write_header(const struct renewal_batch_header *header, uint8_t *bytes) {
    store_be64(bytes + SEQUENCE_OFFSET, header->sequence);
    store_be64(bytes + DIGEST_OFFSET, header->digest);
    store_be16(bytes + LENGTH_OFFSET, (uint16_t)header->authorities.length);
    memcpy(bytes + RENEWAL_BATCH_HEADER_BYTES, header->authorities.bytes, header->authorities.length);
    return RENEWAL_BATCH_HEADER_BYTES + header->authorities.length;
}

size_t renewal_batch_read_header(const uint8_t *bytes, size_t length, struct renewal_batch_header *header) {
    *header = (struct renewal_batch_header){0};
    if (length < RENEWAL_BATCH_HEADER_BYTES)
        return 0;
    size_t authorities_length = load_be16(bytes + LENGTH_OFFSET);
    if (authorities_length > MIN(sizeof header->authorities.bytes, length - RENEWAL_BATCH_HEADER_BYTES))
        return 0;
    header->sequence = load_be64(bytes + SEQUENCE_OFFSET);
    header->digest = load_be64(bytes + DIGEST_OFFSET);
    header->authorities.length = authorities_length;
    memcpy(header->authorities.bytes, bytes + RENEWAL_BATCH_HEADER_BYTES, authorities_length);
    return RENEWAL_BATCH_HEADER_BYTES + authorities_length;
}
