/* These rows of TABLE_RENEWALS are sealed:
 *
 *   'q'              -> the digest (8)
 *   'r', group, name -> that name's latest entry */
#include "server/store/credentials/revocation_list.h"

#include "server/store/engine/sealed_row.h"
#include "server/store/request.h"

enum { GROUP_LENGTH_OFFSET = 8, NAME_LENGTH_OFFSET = 9, ROW_KEY_BYTES = 1 + OWNER_KEY_BYTES };
enum { MAX_CLEARED_PER_REQUEST = 1024, COST_PER_BYTE = 16 };
static_assert((int)REVOCATION_CURSOR_BYTES == (int)OWNER_KEY_BYTES);

static const struct byte_span digest_key = {(const uint8_t *)"q", 1};

size_t revocation_entry_encode(const struct revocation *revocation, uint8_t *output) {
    struct byte_span group = byte_span_from_string(revocation->group), name = byte_span_from_string(revocation->name);
    store_be64(output, revocation->until_us);
    output[GROUP_LENGTH_OFFSET] = (uint8_t)group.length;
    output[NAME_LENGTH_OFFSET] = (uint8_t)name.length;
    return (size_t)(byte_span_copy(byte_span_copy(output + REVOCATION_ENTRY_HEADER_BYTES, group), name) - output);
}

bool revocation_entry_decode(struct byte_span *entries, struct revocation *revocation) {
    if (entries->length < REVOCATION_ENTRY_HEADER_BYTES)
        return false;
    const uint8_t *entry = entries->data, *group = entry + REVOCATION_ENTRY_HEADER_BYTES;
    size_t size = (size_t)REVOCATION_ENTRY_HEADER_BYTES + entry[GROUP_LENGTH_OFFSET] + entry[NAME_LENGTH_OFFSET];
    if (size > entries->length)
        return false;
    *entries = (struct byte_span){entry + size, entries->length - size};
    revocation->until_us = load_be64(entry);
    return revocation->until_us <= INT64_MAX && name_from_wire(group, entry[GROUP_LENGTH_OFFSET], revocation->group) &&
           name_from_wire(group + entry[GROUP_LENGTH_OFFSET], entry[NAME_LENGTH_OFFSET], revocation->name);
}

/* Sets *number to the first 8 bytes of the row `key`. Returns ROW_MISSING also if the row is corrupt. */
static int get_leading_number(struct engine *engine, struct byte_span key, uint64_t *number) {
    uint8_t value[REVOCATION_ENTRY_MAX_BYTES];
    struct row row = {.key = key};
    int result = row_get(engine, TABLE_RENEWALS, key, &row.value);
    if (result == 0 && sealed_row_open(engine, row, value, sizeof value) < sizeof *number)
        return ROW_MISSING;
    if (result == 0)
        *number = load_be64(value);
    return result;
}

/* Entries are accepted even if the store is full: only an operator can add them. */
static int add_entries(struct engine *engine, struct byte_span entries, uint64_t *digest) {
    for (struct revocation revocation; revocation_entry_decode(&entries, &revocation);) {
        uint8_t key[ROW_KEY_BYTES] = {'r'}, value[REVOCATION_ENTRY_MAX_BYTES];
        uint64_t name = name_hash(revocation.group, revocation.name), old_until_us = 0;
        write_owner_key(key + 1, name_hash(revocation.group, ""), name);
        int result = get_leading_number(engine, (struct byte_span){key, sizeof key}, &old_until_us);
        if (result == 0 && old_until_us >= revocation.until_us)
            continue;
        *digest += revocation_get_digest(name, revocation.until_us) -
                   (result == 0 ? revocation_get_digest(name, old_until_us) : 0);
        if (ignore_missing(result) == 0)
            result = sealed_row_put(engine, TABLE_RENEWALS, (struct byte_span){key, sizeof key},
                                    (struct byte_span){value, revocation_entry_encode(&revocation, value)});
        if (result != 0)
            return result;
    }
    return 0;
}

static bool is_entry_row(struct row row) {
    return row.key.length == ROW_KEY_BYTES && row.key.data[0] == 'r';
}

/* Appends the entries from `cursor` on to `response`, which holds *length bytes. */
static int fetch_entries(struct engine *engine, const uint8_t *cursor, uint8_t *response, size_t *length) {
    uint8_t key[ROW_KEY_BYTES] = {'r'};
    struct row row;
    memcpy(key + 1, cursor, REVOCATION_CURSOR_BYTES);
    int result = row_seek(engine, TABLE_RENEWALS, (struct byte_span){key, sizeof key}, &row);
    for (; result == 0 && is_entry_row(row); result = row_next(engine, TABLE_RENEWALS, &row)) {
        if (*length + REVOCATION_ENTRY_MAX_BYTES > REVOCATION_MESSAGE_MAX_BYTES) {
            response[REVOCATION_RESPONSE_HAS_MORE_OFFSET] = 1;
            memcpy(response + REVOCATION_RESPONSE_CURSOR_OFFSET, row.key.data + 1, REVOCATION_CURSOR_BYTES);
            break;
        }
        *length += sealed_row_open(engine, row, response + *length, REVOCATION_ENTRY_MAX_BYTES);
    }
    return ignore_missing(result);
}

/* Updates *digest for each removed row, so that it describes the remaining rows if no further request comes. */
static int clear_entries(struct engine *engine, uint8_t *response, uint64_t *digest) {
    for (size_t count = 0; count < MAX_CLEARED_PER_REQUEST; count++) {
        uint8_t key[ROW_KEY_BYTES] = {'r'};
        struct row row;
        int result = row_seek(engine, TABLE_RENEWALS, (struct byte_span){key, 1}, &row);
        if (result != 0 || !is_entry_row(row)) {
            *digest = 0;
            return ignore_missing(result);
        }
        memcpy(key, row.key.data, sizeof key);
        uint64_t until_us = 0;
        result = ignore_missing(get_leading_number(engine, (struct byte_span){key, sizeof key}, &until_us));
        *digest -= revocation_get_digest(load_be64(key + ROW_KEY_BYTES - 8), until_us);
        if (result != 0 || (result = row_remove(engine, TABLE_RENEWALS, (struct byte_span){key, sizeof key})) != 0)
            return result;
    }
    response[REVOCATION_RESPONSE_HAS_MORE_OFFSET] = 1;
    return 0;
}

static int execute_revocations(struct transaction *transaction, struct queued_request *request) {
    if (request->body_length < REVOCATION_REQUEST_HEADER_BYTES || request->body[0] > REVOCATIONS_CLEAR) {
        request_reject(request, STORE_MALFORMED);
        return 0;
    }
    struct engine *engine = transaction->engine;
    struct byte_span entries = {request->body + REVOCATION_REQUEST_HEADER_BYTES,
                                request->body_length - (size_t)REVOCATION_REQUEST_HEADER_BYTES};
    uint8_t response[REVOCATION_MESSAGE_MAX_BYTES];
    size_t length = REVOCATION_RESPONSE_HEADER_BYTES;
    memset(response, 0, length);
    uint64_t old_digest = 0;
    int result = ignore_missing(get_leading_number(engine, digest_key, &old_digest));
    uint64_t digest = old_digest;
    if (result == 0)
        result = request->body[0] == REVOCATIONS_ADD     ? add_entries(engine, entries, &digest)
                 : request->body[0] == REVOCATIONS_FETCH ? fetch_entries(engine, request->body + 1, response, &length)
                                                         : clear_entries(engine, response, &digest);
    store_be64(response, digest);
    if (result == 0 && digest != old_digest)
        result = sealed_row_put(engine, TABLE_RENEWALS, digest_key, (struct byte_span){response, sizeof digest});
    uint8_t *buffer = request_reserve_response(request, length);
    request->status = buffer != NULL ? STORE_OK : STORE_BUSY;
    if (buffer != NULL)
        memcpy(buffer, response, length);
    transaction->cost += COST_PER_BYTE * (entries.length + length);
    return result;
}

const struct request_handler revocations_handler = {.is_write = request_always_writes, .execute = execute_revocations};
