/* Per-key, per-direction state: sequence numbers, cipher blocks used, and the anti-replay window. */
#ifndef THRONG_PROTO_WIRE_FLOW_H
#define THRONG_PROTO_WIRE_FLOW_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    FLOW_RESERVE_BLOCKS = 256,   /* reserved for rekey and close records */
    FLOW_MIN_BLOCK_LIMIT = 4096, /* a fresh key must fit the largest message and the reserve */
    FLOW_WINDOW = 64,
    FLOW_OLD_KEY_GRACE_MS = 5000, /* UDP: how long the previous key stays valid after a rekey */
};

/* Zero-initialize for a new key. 32 bits suffice: a record costs at least 2 of at most 2^30 blocks. */
struct flow {
    uint32_t next_sequence; /* highest sequence number so far, plus 1 */
    uint32_t blocks_used;
};

/* Returns the 16-byte blocks that a record of `plaintext_bytes` counts against its key's limit. */
static inline uint32_t flow_count_blocks(size_t plaintext_bytes) {
    return (uint32_t)((plaintext_bytes + 15) / 16 + 2);
}

/* Returns whether one more record stays within `limit` blocks. For ordinary records, pass the block limit minus
 * FLOW_RESERVE_BLOCKS. */
static inline bool flow_has_capacity(const struct flow *flow, size_t plaintext_bytes, uint32_t limit) {
    return flow->blocks_used + flow_count_blocks(plaintext_bytes) <= limit;
}

/* Returns whether at least half of the `limit` blocks are used. */
static inline bool flow_needs_rekey(const struct flow *flow, uint32_t limit) {
    return flow->blocks_used >= limit / 2;
}

/* Counts a record and returns its sequence number. The record must pass flow_has_capacity and must then be sent. */
static inline uint32_t flow_alloc_sequence(struct flow *flow, size_t plaintext_bytes) {
    flow->blocks_used += flow_count_blocks(plaintext_bytes);
    return flow->next_sequence++;
}

/* TCP: counts an authenticated record if `sequence` (without the direction bit) is the next expected. Otherwise returns
 * false. */
static inline bool flow_accept_in_order(struct flow *flow, uint64_t sequence, size_t plaintext_bytes) {
    if (sequence != flow->next_sequence)
        return false;
    flow_alloc_sequence(flow, plaintext_bytes);
    return true;
}

/* UDP: counts an authenticated record, or returns false if `sequence` is a duplicate or older than the anti-replay
 * window. Bit n of `*window` represents sequence next - 1 - n. */
static inline bool flow_accept_in_window(struct flow *flow, uint64_t *window, uint64_t sequence,
                                         size_t plaintext_bytes) {
    if (sequence >= UINT32_MAX)
        return false;
    if (sequence >= flow->next_sequence) {
        uint64_t ahead = sequence + 1 - flow->next_sequence;
        *window = (ahead < FLOW_WINDOW ? *window << ahead : 0) | 1;
        flow->next_sequence = (uint32_t)sequence + 1;
    } else {
        uint64_t behind = flow->next_sequence - 1 - sequence;
        if (behind >= FLOW_WINDOW || (*window >> behind & 1))
            return false;
        *window |= UINT64_C(1) << behind;
    }
    flow->blocks_used += flow_count_blocks(plaintext_bytes);
    return true;
}

#endif
