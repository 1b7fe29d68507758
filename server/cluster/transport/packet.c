#include "server/cluster/transport/packet.h"

#include <assert.h>
#include <sodium.h>

#include "proto/wire/frame.h"

enum { VERSION = 2 };
enum {
    VERSION_OFFSET = 0,
    SUITE_OFFSET = 1,
    LENGTH_OFFSET = 4,
    FROM_OFFSET = 8,
    FROM_NONCE_OFFSET = 24,
    TO_NONCE_OFFSET = 32,
    SEQUENCE_OFFSET = 40
};
enum { STATUS_POSITION_OFFSET = 0, STATUS_ACK_OFFSET = 8, STATUS_DIGEST_OFFSET = 16, STATUS_FLAGS_OFFSET = 24 };

/* CBC is serial within a record, so the data is split into many records, which a kernel seals in parallel. */
enum {
    CLEARTEXT_HEADER_BYTES = 48,
    STATUS_BYTES = 32,
    CHUNK_BYTES = 512,
    MAX_RECORDS = 1 + PACKET_MAX_DATA / CHUNK_BYTES
};
static_assert(PACKET_MAX_DATA % CHUNK_BYTES == 0, "MAX_RECORDS assumes whole chunks");

static size_t count_records(size_t length) {
    return 1 + howmany(length, CHUNK_BYTES);
}

/* Returns the header of record `record_index` in a packet with `length` data bytes. Record 0 is the status. */
static struct frame_header make_record_header(size_t record_index, size_t length) {
    size_t bytes =
        record_index == 0 ? STATUS_BYTES : MIN(length - (record_index - 1) * CHUNK_BYTES, (size_t)CHUNK_BYTES);
    return (struct frame_header){.length = (uint16_t)bytes, .sequence = record_index};
}

size_t packet_get_size(const struct suite *suite, size_t length) {
    return CLEARTEXT_HEADER_BYTES + suite_get_record_bytes(suite, STATUS_BYTES) +
           length / CHUNK_BYTES * suite_get_record_bytes(suite, CHUNK_BYTES) +
           (length % CHUNK_BYTES != 0 ? suite_get_record_bytes(suite, length % CHUNK_BYTES) : 0);
}

static void derive_key(const struct packet_keys *keys, const struct suite *suite, const struct node_id *to,
                       const uint8_t *cleartext_header, uint8_t stored_key[KEY_BYTES]) {
    uint8_t input[CLEARTEXT_HEADER_BYTES + NODE_ID_BYTES], key[KEY_BYTES];
    memcpy(mempcpy(input, cleartext_header, CLEARTEXT_HEADER_BYTES), to->bytes, NODE_ID_BYTES);
    crypto_generichash(key, sizeof key, input, sizeof input, keys->secret, sizeof keys->secret);
    suite_store_key(suite, key, stored_key);
    sodium_memzero(key, sizeof key);
}

void packet_seal(const struct packet_keys *keys, const struct node_id *to, const struct packet *packet, uint8_t *out) {
    uint8_t key[KEY_BYTES], status[STATUS_BYTES];
    memset(out, 0, CLEARTEXT_HEADER_BYTES);
    out[VERSION_OFFSET] = VERSION;
    out[SUITE_OFFSET] = (uint8_t)keys->suite->id;
    store_be32(out + LENGTH_OFFSET, (uint32_t)packet->length);
    memcpy(out + FROM_OFFSET, packet->from.bytes, NODE_ID_BYTES);
    store_be64(out + FROM_NONCE_OFFSET, packet->from_nonce);
    store_be64(out + TO_NONCE_OFFSET, packet->to_nonce);
    store_be64(out + SEQUENCE_OFFSET, packet->sequence);
    store_be64(status + STATUS_POSITION_OFFSET, packet->offset);
    store_be64(status + STATUS_ACK_OFFSET, packet->ack_offset);
    store_be64(status + STATUS_DIGEST_OFFSET, packet->revocation_digest);
    store_be64(status + STATUS_FLAGS_OFFSET, (uint64_t)packet->flags << 56 | packet->store_id);
    derive_key(keys, keys->suite, to, out, key);

    struct suite_job jobs[MAX_RECORDS];
    size_t count = count_records(packet->length);
    uint8_t *record = out + CLEARTEXT_HEADER_BYTES;
    for (size_t i = 0; i < count; i++) {
        struct frame_header header = make_record_header(i, packet->length);
        const uint8_t *plaintext = i == 0 ? status : packet->data + (i - 1) * CHUNK_BYTES;
        frame_write_header(record, header);
        if (header.length % 16 !=
            0) /* copied, because a kernel reads whole 16-byte blocks and would overrun the source */
            plaintext = memcpy(record + FRAME_HEADER_BYTES, plaintext, header.length);
        jobs[i] = (struct suite_job){key, NULL, record, plaintext, false};
        record += suite_get_record_bytes(keys->suite, header.length);
    }
    suite_seal(keys->kernel, keys->suite, jobs, count);
    sodium_memzero(key, sizeof key);
}

static bool open_records(const struct packet_keys *keys, const struct suite *suite, const uint8_t *key, uint8_t *record,
                         size_t length, struct suite_job *jobs) {
    size_t count = count_records(length);
    for (size_t i = 0; i < count; i++) {
        uint8_t expected[FRAME_HEADER_BYTES];
        frame_write_header(expected, make_record_header(i, length));
        if (memcmp(record, expected, sizeof expected) != 0)
            return false;
        jobs[i] = (struct suite_job){key, NULL, record, NULL, false};
        record += suite_get_record_bytes(suite, make_record_header(i, length).length);
    }
    suite_open(keys->kernel, suite, jobs, count);
    bool valid = true;
    for (size_t i = 0; i < count; i++)
        valid &= jobs[i].valid;
    return valid;
}

bool packet_open(const struct packet_keys *keys, const struct node_id *self, uint8_t *bytes, size_t size,
                 struct packet *packet) {
    if (size < CLEARTEXT_HEADER_BYTES || bytes[VERSION_OFFSET] != VERSION ||
        (bytes[SUITE_OFFSET] != SUITE_SCHEME2 && bytes[SUITE_OFFSET] != SUITE_CHACHA20POLY1305))
        return false;
    const struct suite *suite = suite_find_by_id(bytes[SUITE_OFFSET]);
    *packet = (struct packet){.from_nonce = load_be64(bytes + FROM_NONCE_OFFSET),
                              .to_nonce = load_be64(bytes + TO_NONCE_OFFSET),
                              .sequence = load_be64(bytes + SEQUENCE_OFFSET),
                              .data = bytes,
                              .length = load_be32(bytes + LENGTH_OFFSET)};
    memcpy(packet->from.bytes, bytes + FROM_OFFSET, NODE_ID_BYTES);
    if (packet->length > PACKET_MAX_DATA || size != packet_get_size(suite, packet->length))
        return false;
    uint8_t key[KEY_BYTES];
    struct suite_job jobs[MAX_RECORDS];
    derive_key(keys, suite, packet->to_nonce != 0 ? self : &(struct node_id){{0}}, bytes, key);
    bool valid = open_records(keys, suite, key, bytes + CLEARTEXT_HEADER_BYTES, packet->length, jobs);
    sodium_memzero(key, sizeof key);
    if (!valid)
        return false;
    const uint8_t *status = bytes + CLEARTEXT_HEADER_BYTES + FRAME_HEADER_BYTES;
    packet->offset = load_be64(status + STATUS_POSITION_OFFSET);
    packet->ack_offset = load_be64(status + STATUS_ACK_OFFSET);
    packet->revocation_digest = load_be64(status + STATUS_DIGEST_OFFSET);
    packet->flags = status[STATUS_FLAGS_OFFSET];
    packet->store_id = load_be64(status + STATUS_FLAGS_OFFSET) & PACKET_STORE_ID_MASK;
    for (size_t i = 1; i < count_records(packet->length); i++)
        memmove(bytes + (i - 1) * CHUNK_BYTES, jobs[i].record + FRAME_HEADER_BYTES,
                make_record_header(i, packet->length).length);
    return true;
}
