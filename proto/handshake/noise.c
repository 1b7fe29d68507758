#include "proto/handshake/noise.h"

#include <sodium.h>

/* In a Diffie-Hellman token, the first letter is the initiator's key and the second the responder's. */
enum token { END, E, S, EE, ES, SE, SS };

static const struct {
    char name[KEY_BYTES + 1]; /* exactly the hash length, so it is the initial hash without padding */
    uint8_t steps;
    uint8_t tokens[3][5];
} patterns[] = {
    [NOISE_IK] = {"Noise_IK_25519_ChaChaPoly_SHA256", 2, {{E, ES, S, SS}, {E, EE, SE}}},
    [NOISE_XX] = {"Noise_XX_25519_ChaChaPoly_SHA256", 3, {{E}, {E, EE, S, ES}, {S, SE}}},
};

static void mix_hash(struct noise *noise, const uint8_t *data, size_t length) {
    crypto_hash_sha256_state state;
    crypto_hash_sha256_init(&state);
    crypto_hash_sha256_update(&state, noise->hash, KEY_BYTES);
    crypto_hash_sha256_update(&state, data, length);
    crypto_hash_sha256_final(&state, noise->hash);
}

/* Noise's HKDF with two outputs. `first` may alias `chaining_key`. */
static void compute_hkdf(const uint8_t *chaining_key, const uint8_t *input, size_t length, uint8_t *first,
                         uint8_t *second) {
    uint8_t secret[KEY_BYTES], block[KEY_BYTES + 1];
    crypto_auth_hmacsha256(secret, input, length, chaining_key);
    crypto_auth_hmacsha256(block, (const uint8_t[]){1}, 1, secret);
    block[KEY_BYTES] = 2;
    crypto_auth_hmacsha256(second, block, sizeof block, secret);
    memcpy(first, block, KEY_BYTES);
    sodium_memzero(secret, sizeof secret);
    sodium_memzero(block, sizeof block);
}

/* Performs the Diffie-Hellman operation for `token`, then MixKey. Returns false for a low-order key. */
static bool mix_dh(struct noise *noise, enum token token) {
    bool initiator_static = token == SE || token == SS, responder_static = token == ES || token == SS;
    bool local_is_static = noise->initiator ? initiator_static : responder_static;
    bool remote_is_static = noise->initiator ? responder_static : initiator_static;
    uint8_t shared[KEY_BYTES];
    if (crypto_scalarmult(shared, local_is_static ? noise->local.secret : noise->ephemeral.secret,
                          remote_is_static ? noise->remote : noise->remote_ephemeral) != 0)
        return false;
    compute_hkdf(noise->chaining_key, shared, sizeof shared, noise->chaining_key, noise->key);
    sodium_memzero(shared, sizeof shared);
    noise->has_key = true;
    noise->nonce = 0;
    return true;
}

static size_t get_tag_bytes(const struct noise *noise) {
    return noise->has_key ? NOISE_TAG_BYTES : 0;
}

static size_t encrypt_and_hash(struct noise *noise, const uint8_t *plaintext, size_t length, uint8_t *out) {
    const uint8_t nonce[crypto_aead_chacha20poly1305_IETF_NPUBBYTES] = {[4] = noise->nonce++};
    if (noise->has_key)
        crypto_aead_chacha20poly1305_ietf_encrypt(out, NULL, plaintext, length, noise->hash, KEY_BYTES, NULL, nonce,
                                                  noise->key);
    else if (length > 0)
        memcpy(out, plaintext, length);
    mix_hash(noise, out, length + get_tag_bytes(noise));
    return length + get_tag_bytes(noise);
}

static bool decrypt_and_hash(struct noise *noise, const uint8_t *in, size_t length, uint8_t *plaintext) {
    const uint8_t nonce[crypto_aead_chacha20poly1305_IETF_NPUBBYTES] = {[4] = noise->nonce++};
    if (!noise->has_key)
        memcpy(plaintext, in, length);
    else if (crypto_aead_chacha20poly1305_ietf_decrypt(plaintext, NULL, NULL, in, length, noise->hash, KEY_BYTES, nonce,
                                                       noise->key) != 0)
        return false;
    mix_hash(noise, in, length);
    return true;
}

void noise_init(struct noise *noise, enum noise_pattern pattern, bool initiator, const void *prologue,
                size_t prologue_length, const struct keypair *local, const uint8_t *remote) {
    *noise = (struct noise){.local = *local, .pattern = pattern, .initiator = initiator};
    memcpy(noise->hash, patterns[pattern].name, KEY_BYTES);
    memcpy(noise->chaining_key, noise->hash, KEY_BYTES);
    mix_hash(noise, prologue, prologue_length);
    if (remote != NULL)
        memcpy(noise->remote, remote, KEY_BYTES);
    if (pattern == NOISE_IK)
        mix_hash(noise, initiator ? noise->remote : local->public, KEY_BYTES);
}

bool noise_is_finished(const struct noise *noise) {
    return noise->step == patterns[noise->pattern].steps;
}

static bool is_local_step(const struct noise *noise) {
    return (noise->step % 2 == 0) == noise->initiator;
}

size_t noise_write(struct noise *noise, const uint8_t *payload, size_t length, uint8_t *message) {
    if (noise_is_finished(noise) || !is_local_step(noise))
        return 0;
    uint8_t *end = message;
    for (const uint8_t *token = patterns[noise->pattern].tokens[noise->step]; *token != END; token++) {
        if (*token == E) {
            if (!noise->has_ephemeral)
                keypair_generate(KEY_CLIENT, &noise->ephemeral);
            mix_hash(noise, noise->ephemeral.public, KEY_BYTES);
            end = mempcpy(end, noise->ephemeral.public, KEY_BYTES);
        } else if (*token == S) {
            end += encrypt_and_hash(noise, noise->local.public, KEY_BYTES, end);
        } else if (!mix_dh(noise, *token)) {
            return 0;
        }
    }
    end += encrypt_and_hash(noise, payload, length, end);
    noise->step++;
    return (size_t)(end - message);
}

static bool read_message(struct noise *noise, const uint8_t *message, size_t length, uint8_t *payload,
                         size_t *payload_length) {
    for (const uint8_t *token = patterns[noise->pattern].tokens[noise->step]; *token != END; token++) {
        size_t token_bytes = *token == E ? KEY_BYTES : *token == S ? KEY_BYTES + get_tag_bytes(noise) : 0;
        if (token_bytes > length)
            return false;
        if (*token == E) {
            memcpy(noise->remote_ephemeral, message, KEY_BYTES);
            mix_hash(noise, message, KEY_BYTES);
        } else if (*token == S ? !decrypt_and_hash(noise, message, token_bytes, noise->remote)
                               : !mix_dh(noise, *token)) {
            return false;
        }
        message += token_bytes;
        length -= token_bytes;
    }
    if (length < get_tag_bytes(noise) || !decrypt_and_hash(noise, message, length, payload))
        return false;
    *payload_length = length - get_tag_bytes(noise);
    noise->step++;
    return true;
}

bool noise_read(struct noise *noise, const uint8_t *message, size_t length, uint8_t *payload, size_t *payload_length) {
    struct noise tentative = *noise;
    bool succeeded = !noise_is_finished(noise) && !is_local_step(noise) &&
                     read_message(&tentative, message, length, payload, payload_length);
    if (succeeded)
        *noise = tentative;
    sodium_memzero(&tentative, sizeof tentative);
    return succeeded;
}

void noise_split(const struct noise *noise, uint8_t from_initiator[KEY_BYTES], uint8_t from_responder[KEY_BYTES]) {
    compute_hkdf(noise->chaining_key, (const uint8_t *)"", 0, from_initiator, from_responder);
}
