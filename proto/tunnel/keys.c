/* Peer authentication and key agreement: Noise XX in unsealed packets initially, and inside the tunnel for each
 * rekey. */
#include <assert.h>
#include <sodium.h>

#include "proto/tunnel/internal.h"

static const char prologue_label[] = "throng tunnel/1";
static_assert(TUNNEL_VERSION == 1, "the prologue names the version");

enum {
    MAX_PAYLOAD = 1 + CREDENTIAL_MAX_BYTES, /* suite id, then a credential in messages 2 and 3 */
    MAX_MESSAGE = NOISE_MAX_OVERHEAD + MAX_PAYLOAD,
    /* The relay's key lifetime also applies to tunnel keys, clamped to this range. */
    MIN_LIFETIME_MS = 2000,
    MAX_LIFETIME_MS = 12 * 60 * 60 * 1000,
};
static_assert(2 * (MAX_MESSAGE / 16 + 4) + 2 * 3 <= FLOW_RESERVE_BLOCKS, "a rekey must fit in a key's reserved blocks");

/* Initializes Noise XX. The prologue includes the port, so the relay cannot redirect a tunnel to another service of the
 * same name. */
static void start_noise(struct tunnel *tunnel) {
    const struct tunnel_mux *mux = tunnel->mux;
    uint8_t prologue[sizeof prologue_label + 8];
    memcpy(prologue, prologue_label, sizeof prologue_label);
    store_be32(prologue + sizeof prologue_label, tunnel->id);
    store_be32(prologue + sizeof prologue_label + 4, tunnel->initiator ? tunnel->peer.port : mux->port);
    noise_init(&tunnel->noise, NOISE_XX, tunnel->initiator, prologue, sizeof prologue, &mux->profile->key, NULL);
    if (tunnel->state == TUNNEL_ESTABLISHED) {
        tunnel->rekey_state = REKEY_HANDSHAKING;
    } else {
        tunnel->state = TUNNEL_HANDSHAKING;
        tunnel->last_received_ms = mux->now_ms;
    }
}

static bool send_noise_message(struct tunnel *tunnel) {
    const struct signed_credential *credential = &tunnel->mux->profile->signed_credential;
    bool first = tunnel->noise.step == 0;
    uint8_t payload[MAX_PAYLOAD] = {(uint8_t)tunnel->suite->id}, message[MAX_MESSAGE];
    memcpy(payload + 1, credential->bytes, credential->length);
    size_t length = noise_write(&tunnel->noise, payload, first ? 1 : 1 + credential->length, message);
    if (length == 0)
        return tunnel_fail_protocol(tunnel);
    if (tunnel->state == TUNNEL_ESTABLISHED)
        packets_queue_control(tunnel, TUNNEL_NOISE, 0, message, length);
    else
        packets_queue_unsealed(tunnel->mux, tunnel->peer,
                               (struct frame_header){first ? PACKET_HELLO : PACKET_HANDSHAKE, TUNNEL_VERSION,
                                                     (uint16_t)length, tunnel->id, tunnel_get_direction_bit(tunnel)},
                               message);
    return !tunnel->failed;
}

void keys_start_handshake(struct tunnel *tunnel) {
    if (tunnel->suite == NULL)
        tunnel->suite = tunnel->mux->suite;
    start_noise(tunnel);
    send_noise_message(tunnel);
}

/* Verifies the peer's credential, name and group. Expiry and revocation are enforced by the relay, whose clock is
 * authoritative. */
static bool verify_peer(struct tunnel *tunnel, const uint8_t *bytes, size_t length) {
    const struct profile *profile = tunnel->mux->profile;
    struct credential peer;
    struct refusal refusal;
    if (!credential_verify(bytes, length, &profile->authorities, tunnel->noise.remote, &peer, &refusal))
        return tunnel_fail(tunnel, STREAM_UNTRUSTED, ABORT_UNTRUSTED, "is not trusted: %s",
                           refusal.reason == WIRE__REASON__UNKNOWN_AUTHORITY
                               ? "our profile does not list the authority that signed its credential; enrol again, or "
                                 "add that authority to the profile"
                               : "its credential is corrupt, forged, or for another key");
    if (strcmp(peer.name, tunnel->name) != 0 || strcmp(peer.group, profile->credential.group) != 0)
        return tunnel_fail(tunnel, STREAM_UNTRUSTED, ABORT_UNTRUSTED,
                           "is not trusted: it presented the credential of %s in group %s", peer.name, peer.group);
    return true;
}

/* Selects the preferred suite if both ends prefer the same one, and otherwise chacha20poly1305. A rekey keeps the
 * suite. */
static void negotiate_suite(struct tunnel *tunnel, uint8_t peer_suite_id) {
    if (tunnel->state != TUNNEL_ESTABLISHED && tunnel->noise.step < 3)
        tunnel->suite =
            peer_suite_id == tunnel->mux->suite->id ? tunnel->mux->suite : suite_find_by_id(SUITE_CHACHA20POLY1305);
}

/* Installs the finished handshake's key for `direction`, and resets its counters. */
static void install_key(struct tunnel *tunnel, struct direction_key *direction) {
    uint8_t keys[2][KEY_BYTES];
    noise_split(&tunnel->noise, keys[0], keys[1]);
    bool is_outgoing = direction == &tunnel->out;
    suite_store_key(tunnel->suite, keys[is_outgoing != tunnel->initiator], direction->key);
    sodium_memzero(keys, sizeof keys);
    direction->flow = (struct flow){0};
    direction->key_epoch++;
    if (is_outgoing)
        tunnel->key_installed_ms = tunnel->last_sent_ms = tunnel->mux->now_ms;
    tunnel_schedule(tunnel);
}

static void switch_send_key(struct tunnel *tunnel) {
    packets_queue_control(tunnel, TUNNEL_SWITCH, 0, NULL, 0);
    install_key(tunnel, &tunnel->out);
}

static void finish_noise(struct tunnel *tunnel) {
    if (tunnel->state == TUNNEL_ESTABLISHED) {
        tunnel->rekey_state = REKEY_SWITCHING;
        if (tunnel->initiator)
            switch_send_key(tunnel);
        return;
    }
    install_key(tunnel, &tunnel->out);
    install_key(tunnel, &tunnel->in);
    sodium_memzero(&tunnel->noise, sizeof tunnel->noise);
    tunnel->state = TUNNEL_ESTABLISHED;
    tunnel->round_trip_ms = tunnel->mux->now_ms - tunnel->last_received_ms;
    tunnel->last_received_ms = tunnel->last_grant_ms = tunnel->mux->now_ms;
}

void keys_handle_noise(struct tunnel *tunnel, const uint8_t *message, size_t length) {
    bool running = tunnel->state == TUNNEL_HANDSHAKING || tunnel->rekey_state == REKEY_HANDSHAKING;
    if (!running && (tunnel->initiator || tunnel->rekey_state == REKEY_SWITCHING)) {
        tunnel_fail_protocol(tunnel);
        return;
    }
    if (!running)
        start_noise(tunnel);
    uint8_t payload[MAX_MESSAGE];
    size_t payload_length;
    if (length > MAX_MESSAGE || !noise_read(&tunnel->noise, message, length, payload, &payload_length) ||
        payload_length == 0) {
        tunnel_fail(tunnel, STREAM_BROKEN, ABORT_BROKEN,
                    "failed the handshake: it was corrupted or redirected in transit");
        return;
    }
    if (running && !verify_peer(tunnel, payload + 1, payload_length - 1))
        return;
    negotiate_suite(tunnel, payload[0]);
    if (!noise_is_finished(&tunnel->noise) && !send_noise_message(tunnel))
        return;
    if (noise_is_finished(&tunnel->noise))
        finish_noise(tunnel);
}

void keys_handle_rekey_request(struct tunnel *tunnel) {
    if (tunnel->initiator && tunnel->rekey_state == REKEY_NONE)
        keys_start_handshake(tunnel);
}

void keys_handle_switch(struct tunnel *tunnel) {
    if (tunnel->rekey_state != REKEY_SWITCHING) {
        tunnel_fail_protocol(tunnel);
        return;
    }
    if (!tunnel->initiator)
        switch_send_key(tunnel);
    install_key(tunnel, &tunnel->in);
    sodium_memzero(&tunnel->noise, sizeof tunnel->noise);
    tunnel->rekey_state = REKEY_NONE;
}

static uint32_t get_block_limit(const struct tunnel *tunnel) {
    return MIN(tunnel->mux->limits.block_limit, tunnel->suite->block_limit);
}

static uint64_t get_key_lifetime_ms(const struct tunnel *tunnel) {
    return MIN(MAX(tunnel->mux->limits.key_lifetime_ms, (uint64_t)MIN_LIFETIME_MS), (uint64_t)MAX_LIFETIME_MS);
}

void keys_rekey_if_due(struct tunnel *tunnel) {
    bool due = flow_needs_rekey(&tunnel->out.flow, get_block_limit(tunnel)) ||
               tunnel->mux->now_ms - tunnel->key_installed_ms >= get_key_lifetime_ms(tunnel) / 2;
    if (!due || tunnel->rekey_state != REKEY_NONE || tunnel->failed)
        return;
    if (tunnel->initiator) {
        keys_start_handshake(tunnel);
        return;
    }
    packets_queue_control(tunnel, TUNNEL_RENEW, 0, NULL, 0);
    tunnel->rekey_state = REKEY_REQUESTED;
}

bool keys_may_seal(const struct tunnel *tunnel, size_t length) {
    return flow_has_capacity(&tunnel->out.flow, length, get_block_limit(tunnel) - FLOW_RESERVE_BLOCKS) &&
           tunnel->mux->now_ms - tunnel->key_installed_ms < get_key_lifetime_ms(tunnel);
}
