#include "server/identity/tickets.h"

#include <sodium.h>

enum {
    DAY_OFFSET = 4,
    NONCE_OFFSET = 6,
    NONCE_BYTES = crypto_aead_xchacha20poly1305_ietf_NPUBBYTES,
    SEALED_OFFSET = NONCE_OFFSET + NONCE_BYTES,
    BODY_OFFSET = 2 * TICKET_KEY_ID_BYTES, /* in the plaintext */
    TAG_BYTES = crypto_aead_xchacha20poly1305_ietf_ABYTES,
};

void tickets_init(struct tickets *tickets) {
    *tickets = (struct tickets){.epoch = 1};
    pthread_mutex_init(&tickets->lock, NULL);
}

void tickets_destroy(struct tickets *tickets) {
    pthread_mutex_destroy(&tickets->lock);
    sodium_memzero(tickets, sizeof *tickets);
}

/* Merges `other`, or only advances the keys if it is NULL, and updates `epoch` and `version`. Requires the lock. */
static void merge_locked(struct tickets *tickets, const struct ticket_keys *other, uint64_t now_us) {
    if (other != NULL ? ticket_keys_merge(&tickets->keys, other, now_us)
                      : ticket_keys_advance(&tickets->keys, now_us)) {
        tickets->epoch = tickets->keys.rotation_us + 1;
        tickets->version++;
    }
}

void tickets_set_enabled(struct tickets *tickets, bool enabled, const struct ticket_keys *saved, uint64_t now_us) {
    pthread_mutex_lock(&tickets->lock);
    if (enabled) {
        merge_locked(tickets, saved, now_us);
    } else if (tickets->enabled) {
        sodium_memzero(tickets->keys.chains, sizeof tickets->keys.chains);
        tickets->keys.count = 0;
        tickets->version++;
    }
    tickets->enabled = enabled;
    pthread_mutex_unlock(&tickets->lock);
}

void tickets_merge(struct tickets *tickets, const struct ticket_keys *other, uint64_t now_us) {
    pthread_mutex_lock(&tickets->lock);
    if (tickets->enabled)
        merge_locked(tickets, other, now_us);
    pthread_mutex_unlock(&tickets->lock);
}

uint32_t tickets_copy_keys(struct tickets *tickets, struct ticket_keys *keys) {
    pthread_mutex_lock(&tickets->lock);
    *keys = tickets->keys;
    uint32_t version = tickets->version;
    pthread_mutex_unlock(&tickets->lock);
    return version;
}

/* The keys derived for one ticket: its encryption key and its resumption secret. */
struct ticket_secrets {
    uint8_t sealing_key[KEY_BYTES], secret[KEY_BYTES];
};

/* Derives `secrets` from `chain` and `header`, the ticket's first SEALED_OFFSET bytes. Wipes `chain`, which must be a
 * copy. */
static void derive_secrets(struct ticket_chain *chain, const uint8_t *header, struct ticket_secrets *secrets) {
    ticket_chain_advance(chain, load_be16(header + DAY_OFFSET));
    crypto_generichash((uint8_t *)secrets, sizeof *secrets, header, SEALED_OFFSET, chain->key, KEY_BYTES);
    sodium_memzero(chain, sizeof *chain);
}

void tickets_issue(struct tickets *tickets, const struct signed_credential *credential, const uint8_t *relay_key,
                   uint64_t now_us, struct ticket *ticket) {
    uint8_t plaintext[BODY_OFFSET + CREDENTIAL_MAX_BYTES], authority[KEY_BYTES] = {0};
    size_t length = BODY_OFFSET + credential_copy_body(credential, authority, plaintext + BODY_OFFSET);
    memcpy(mempcpy(plaintext, authority, TICKET_KEY_ID_BYTES), relay_key, TICKET_KEY_ID_BYTES);
    pthread_mutex_lock(&tickets->lock);
    bool enabled = tickets->enabled;
    if (enabled && tickets->keys.chains[0].last_day < ticket_get_day(now_us)) /* the clock has just stepped forward */
        merge_locked(tickets, nullptr, now_us);
    struct ticket_chain chain = tickets->keys.chains[0];
    pthread_mutex_unlock(&tickets->lock);
    ticket->length =
        enabled && SEALED_OFFSET + length + TAG_BYTES <= TICKET_MAX_BYTES ? SEALED_OFFSET + length + TAG_BYTES : 0;
    if (ticket->length > 0) {
        struct ticket_secrets secrets;
        store_be32(ticket->bytes, chain.id);
        store_be16(ticket->bytes + DAY_OFFSET, MAX(ticket_get_day(now_us), chain.first_day));
        randombytes_buf(ticket->bytes + NONCE_OFFSET, NONCE_BYTES);
        derive_secrets(&chain, ticket->bytes, &secrets);
        crypto_aead_xchacha20poly1305_ietf_encrypt(ticket->bytes + SEALED_OFFSET, NULL, plaintext, length, NULL, 0,
                                                   NULL, ticket->bytes + NONCE_OFFSET, secrets.sealing_key);
        memcpy(ticket->secret, secrets.secret, KEY_BYTES);
        sodium_memzero(&secrets, sizeof secrets);
    }
    sodium_memzero(&chain, sizeof chain);
}

/* Copies the chain with `id` to `*chain` and the current epoch to `*epoch`. Returns false if there is no such chain, or
 * if its key for `day` has been erased. */
static bool find_chain(struct tickets *tickets, uint32_t id, uint16_t day, struct ticket_chain *chain,
                       uint64_t *epoch) {
    const struct ticket_keys *keys = &tickets->keys;
    size_t i = 0;
    pthread_mutex_lock(&tickets->lock);
    while (i < keys->count && keys->chains[i].id != id)
        i++;
    bool found = i < keys->count && keys->chains[i].first_day <= day;
    if (found)
        *chain = keys->chains[i];
    *epoch = tickets->epoch;
    pthread_mutex_unlock(&tickets->lock);
    return found;
}

bool tickets_open(struct tickets *tickets, const uint8_t *ticket, size_t length, uint64_t now_us,
                  struct ticket_content *content, struct credential *credential) {
    if (length < SEALED_OFFSET + BODY_OFFSET + TAG_BYTES || length > TICKET_MAX_BYTES)
        return false;
    uint16_t day = load_be16(ticket + DAY_OFFSET), today = ticket_get_day(now_us);
    struct ticket_chain chain;
    if (day > today + 1 || today >= day + TICKET_DAYS ||
        !find_chain(tickets, load_be32(ticket), day, &chain, &content->epoch))
        return false;
    struct ticket_secrets secrets;
    uint8_t plaintext[TICKET_MAX_BYTES];
    derive_secrets(&chain, ticket, &secrets);
    bool opened =
        crypto_aead_xchacha20poly1305_ietf_decrypt(plaintext, NULL, NULL, ticket + SEALED_OFFSET,
                                                   length - SEALED_OFFSET, NULL, 0, ticket + NONCE_OFFSET,
                                                   secrets.sealing_key) == 0 &&
        credential_decode_body(plaintext + BODY_OFFSET, length - SEALED_OFFSET - BODY_OFFSET - TAG_BYTES, credential);
    if (opened) {
        memcpy(content->secret, secrets.secret, KEY_BYTES);
        memcpy(content->authority, plaintext, TICKET_KEY_ID_BYTES);
        memcpy(content->relay_key, plaintext + TICKET_KEY_ID_BYTES, TICKET_KEY_ID_BYTES);
    }
    sodium_memzero(&secrets, sizeof secrets);
    return opened;
}
