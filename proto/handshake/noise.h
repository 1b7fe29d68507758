/* Noise handshakes over 25519, ChaChaPoly and SHA256: IK with the relay, and XX between a tunnel's ends. */
#ifndef THRONG_PROTO_HANDSHAKE_NOISE_H
#define THRONG_PROTO_HANDSHAKE_NOISE_H

#include "common/bytes.h"
#include "proto/identity/keyfile.h"

enum noise_pattern { NOISE_IK, NOISE_XX };

enum { NOISE_TAG_BYTES = 16, NOISE_MAX_OVERHEAD = 2 * KEY_BYTES + 2 * NOISE_TAG_BYTES };

/* Handshake state. It contains no pointers, so a copy can process a message tentatively. Wipe every copy: it holds
 * secrets. */
struct noise {
    struct keypair local, ephemeral;
    uint8_t remote[KEY_BYTES], remote_ephemeral[KEY_BYTES];
    uint8_t chaining_key[KEY_BYTES], hash[KEY_BYTES], key[KEY_BYTES];
    uint8_t nonce, step;
    enum noise_pattern pattern;
    bool initiator, has_key;
    bool has_ephemeral; /* set only by test vectors, with `ephemeral`; otherwise the key is generated on send */
};

/* Initializes a handshake. `remote` is the responder's static key for an IK initiator, and otherwise NULL. */
void noise_init(struct noise *noise, enum noise_pattern pattern, bool initiator, const void *prologue,
                size_t prologue_length, const struct keypair *local, const uint8_t *remote);

/* Writes the next handshake message, at most NOISE_MAX_OVERHEAD longer than `payload`, and returns its length. Returns
 * 0 if the pattern does not expect a local message next, or a peer's key has low order. */
MUST_USE size_t noise_write(struct noise *noise, const uint8_t *payload, size_t length, uint8_t *message);

/* Decrypts the peer's next message into `payload`, which must hold `length` bytes. On failure `noise` is unchanged. */
MUST_USE bool noise_read(struct noise *noise, const uint8_t *message, size_t length, uint8_t *payload,
                         size_t *payload_length);

/* Returns whether every message of the pattern has been processed. */
bool noise_is_finished(const struct noise *noise);

/* Derives one transport key per direction. The handshake must be finished. */
void noise_split(const struct noise *noise, uint8_t from_initiator[KEY_BYTES], uint8_t from_responder[KEY_BYTES]);

#endif
