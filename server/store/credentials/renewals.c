/* Handles STORE_RENEWALS; see renewal_batch.h. Each renewal also enters the directory of credentials.c, whose table it
 * shares. These rows are sealed:
 *
 *   'h'                    -> a batch header: the last number, the digest and the signed authorities
 *   'c', name, public key  -> the number of that client's renewal, its issued_us and its renewed_us
 *   'n', number            -> the renewal */
#include "server/credentials/renewal_batch.h"
#include "server/store/credentials/credentials.h"
#include "server/store/engine/sealed_row.h"

enum { CLIENT_KEY_BYTES = 1 + 8 + KEY_BYTES, NUMBER_KEY_BYTES = 1 + 8 };
enum { NUMBER_OFFSET = 0, ISSUED_OFFSET = 8, RENEWED_OFFSET = 16, CLIENT_BYTES = 24 };
enum { HEADER_MAX_BYTES = RENEWAL_BATCH_HEADER_BYTES + sizeof(struct signed_authorities), COST_PER_BYTE = 4 };

static const struct byte_span header_key = {(const uint8_t *)"h", 1};

static struct byte_span make_number_key(uint8_t key[NUMBER_KEY_BYTES], uint64_t number) {
    key[0] = 'n';
    store_be64(key + 1, number);
    return (struct byte_span){key, NUMBER_KEY_BYTES};
}

static int get_sealed_row(struct engine *engine, struct byte_span key, uint8_t *value, size_t capacity,
                          size_t *length) {
    struct row row = {.key = key};
    int result = row_get(engine, TABLE_RENEWALS, key, &row.value);
    *length = result == 0 ? sealed_row_open(engine, row, value, capacity) : 0;
    return ignore_missing(result);
}

/* Stores `renewal` unless the client has a newer one. Accepted even if the store is full: renewals are few, and a
 * client depends on each. */
static int put_renewal(struct transaction *transaction, struct renewal_batch_header *header, struct byte_span bytes,
                       const struct renewal *renewal, const struct credential *credential) {
    struct engine *engine = transaction->engine;
    uint8_t key[CLIENT_KEY_BYTES] = {'c'}, client[CLIENT_BYTES], number[NUMBER_KEY_BYTES];
    size_t length;
    store_be64(key + 1, renewal->name);
    memcpy(key + 1 + 8, credential->public_key, KEY_BYTES);
    int result = get_sealed_row(engine, (struct byte_span){key, sizeof key}, client, sizeof client, &length);
    if (result == 0 && length == CLIENT_BYTES) {
        struct credential stored = {.issued_us = load_be64(client + ISSUED_OFFSET),
                                    .renewed_us = load_be64(client + RENEWED_OFFSET)};
        if (!credential_is_newer(credential, &stored))
            return 0;
        header->digest -= renewal_get_digest(renewal->name, stored.renewed_us);
        result = ignore_missing(
            row_remove(engine, TABLE_RENEWALS, make_number_key(number, load_be64(client + NUMBER_OFFSET))));
    }
    /* Never below the time, so that no number is reused after a backup is restored. */
    header->sequence = MAX(header->sequence + 1, transaction->now_us);
    header->digest += renewal_get_digest(renewal->name, credential->renewed_us);
    store_be64(client + NUMBER_OFFSET, header->sequence);
    store_be64(client + ISSUED_OFFSET, credential->issued_us);
    store_be64(client + RENEWED_OFFSET, credential->renewed_us);
    if (result == 0)
        result = sealed_row_put(engine, TABLE_RENEWALS, (struct byte_span){key, sizeof key},
                                (struct byte_span){client, sizeof client});
    return result != 0 ? result
                       : sealed_row_put(engine, TABLE_RENEWALS, make_number_key(number, header->sequence), bytes);
}

static int put_renewals(struct transaction *transaction, struct renewal_batch_header *header,
                        struct byte_span entries) {
    struct renewal renewal;
    struct credential credential;
    int result = 0;
    while (result == 0 && renewal_decode(entries.data, entries.length, &renewal) &&
           credential_decode_unverified(&renewal.packed, &credential)) {
        struct byte_span entry = {entries.data, RENEWAL_HEADER_BYTES + renewal.packed.length};
        result = put_renewal(transaction, header, entry, &renewal, &credential);
        if (result == 0)
            result = credentials_put(transaction, &renewal.packed, &credential, CREDENTIAL_SEEN);
        entries = (struct byte_span){entries.data + entry.length, entries.length - entry.length};
    }
    uint8_t bytes[HEADER_MAX_BYTES];
    return result != 0 ? result
                       : sealed_row_put(transaction->engine, TABLE_RENEWALS, header_key,
                                        (struct byte_span){bytes, renewal_batch_write_header(header, bytes)});
}

/* Responds with `header` and as many renewals numbered above `after_number` as fit. */
static int write_response(struct engine *engine, struct queued_request *request, struct renewal_batch_header *header,
                          uint64_t after_number) {
    uint8_t bytes[RENEWAL_BATCH_MAX_BYTES], key[NUMBER_KEY_BYTES];
    size_t length = renewal_batch_write_header(header, bytes);
    struct row row;
    int result = after_number < header->sequence
                     ? row_seek(engine, TABLE_RENEWALS, make_number_key(key, after_number + 1), &row)
                     : ROW_MISSING;
    for (; result == 0 && row.key.length == NUMBER_KEY_BYTES && row.key.data[0] == 'n';
         result = row_next(engine, TABLE_RENEWALS, &row)) {
        if (length + RENEWAL_MAX_BYTES > sizeof bytes) {
            header->sequence = load_be64(row.key.data + 1) - 1;
            break;
        }
        length += sealed_row_open(engine, row, bytes + length, RENEWAL_MAX_BYTES);
    }
    renewal_batch_write_header(header, bytes);
    uint8_t *buffer = request_reserve_response(request, length);
    request->status = buffer != NULL ? STORE_OK : STORE_BUSY;
    if (buffer != NULL)
        memcpy(buffer, bytes, length);
    return ignore_missing(result);
}

static bool is_renewals_write(const struct queued_request *request) {
    return request->body_length > RENEWAL_BATCH_HEADER_BYTES;
}

static int execute_renewals(struct transaction *transaction, struct queued_request *request) {
    struct renewal_batch_header request_header, header;
    size_t header_length = renewal_batch_read_header(request->body, request->body_length, &request_header), length;
    if (header_length == 0) {
        request_reject(request, STORE_MALFORMED);
        return 0;
    }
    uint8_t bytes[HEADER_MAX_BYTES];
    int result = get_sealed_row(transaction->engine, header_key, bytes, sizeof bytes, &length);
    renewal_batch_read_header(bytes, length, &header);
    if (signed_authorities_get_time_us(&request_header.authorities) >
        signed_authorities_get_time_us(&header.authorities))
        header.authorities = request_header.authorities;
    if (result == 0 && is_renewals_write(request))
        result = put_renewals(transaction, &header,
                              (struct byte_span){request->body + header_length, request->body_length - header_length});
    if (result == 0)
        result = write_response(transaction->engine, request, &header, request_header.sequence);
    transaction->cost += COST_PER_BYTE * ((size_t)request->body_length + request->response_length);
    return result;
}

const struct request_handler renewals_handler = {.is_write = is_renewals_write, .execute = execute_renewals};
