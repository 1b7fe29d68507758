/* A probe asks a receiver whether a message is missing, which avoids retransmitting a large message to find out.
 *
 * It is an empty tunnel packet that requests an acknowledgement. A receiver that does not support probes drops it. */
#ifndef THRONG_CLIENT_LIB_RELIABILITY_PROBE_H
#define THRONG_CLIENT_LIB_RELIABILITY_PROBE_H

#include "proto/wire/frame.h"

enum { PROBE_FLAGS = MESSAGE_STREAM | MESSAGE_ACK_REQUESTED };

/* Converts a message id to its probe's id, or a probe id to its message's id. */
static inline uint32_t probe_toggle_id(uint32_t id) {
    return id ^ 0x80000000U;
}

#endif
