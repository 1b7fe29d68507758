#include "proto/identity/authorities.h"

#include <sodium.h>

#include "common/bytes.h"

static const char signature_context[] = "throng authorities 1"; /* signed including its NUL */

struct signing_input {
    size_t length;
    uint8_t bytes[sizeof signature_context + AUTHORITIES_TIME_BYTES + CREDENTIAL_MAX_AUTHORITIES * KEY_BYTES];
};

/* Returns the number of members, or 0 if `list->length` is invalid. */
static size_t count_members(const struct signed_authorities *list) {
    return list->length % AUTHORITIES_MEMBER_BYTES == AUTHORITIES_TIME_BYTES ? list->length / AUTHORITIES_MEMBER_BYTES
                                                                             : 0;
}

static size_t get_key_offset(size_t member_index) {
    return AUTHORITIES_TIME_BYTES + member_index * KEY_BYTES;
}

static size_t get_signature_offset(const struct signed_authorities *list, size_t member_index) {
    return get_key_offset(count_members(list)) + member_index * SIGNATURE_BYTES;
}

/* Returns the bytes that each member signs: the context string, the timestamp and the keys. */
static struct signing_input make_signing_input(const struct signed_authorities *list) {
    struct signing_input input = {.length = sizeof signature_context + get_key_offset(count_members(list))};
    memcpy(mempcpy(input.bytes, signature_context, sizeof signature_context), list->bytes,
           get_key_offset(count_members(list)));
    return input;
}

void signed_authorities_init(struct signed_authorities *out, const struct authorities *list, uint64_t now_us) {
    *out = (struct signed_authorities){.length = AUTHORITIES_TIME_BYTES + list->count * AUTHORITIES_MEMBER_BYTES};
    store_be64(out->bytes, now_us);
    memcpy(out->bytes + get_key_offset(0), list->keys, list->count * KEY_BYTES);
}

bool signed_authorities_sign(struct signed_authorities *list, const struct keypair *signer) {
    struct signing_input input = make_signing_input(list);
    for (size_t i = 0; i < count_members(list); i++) {
        if (memcmp(list->bytes + get_key_offset(i), signer->public, KEY_BYTES) == 0) {
            authority_sign(signer, input.bytes, input.length, list->bytes + get_signature_offset(list, i));
            return true;
        }
    }
    return false;
}

uint64_t signed_authorities_get_time_us(const struct signed_authorities *list) {
    return count_members(list) > 0 ? load_be64(list->bytes) : 0;
}

bool signed_authorities_accept(const struct signed_authorities *list, struct authorities *trusted) {
    struct signing_input input = make_signing_input(list);
    for (size_t i = 0; i < count_members(list); i++) {
        const uint8_t *key = list->bytes + get_key_offset(i);
        if (authorities_contain(trusted, key) &&
            crypto_sign_verify_detached(list->bytes + get_signature_offset(list, i), input.bytes, input.length, key) ==
                0) {
            trusted->count = count_members(list);
            memcpy(trusted->keys, list->bytes + get_key_offset(0), trusted->count * KEY_BYTES);
            return true;
        }
    }
    return false;
}
