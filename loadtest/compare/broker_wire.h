/* Minimal MQTT 3.1.1 (QoS 0) and NATS codecs: a client subscribes to its own topic and publishes to other clients'
 * topics. */
#ifndef THRONG_LOADTEST_COMPARE_BROKER_WIRE_H
#define THRONG_LOADTEST_COMPARE_BROKER_WIRE_H

#include "loadtest/compare/broker.h"

enum { BROKER_WIRE_MAX_OVERHEAD = 128, BROKER_WIRE_MAX_CLIENTS = 1 << 20 };

/* A reserved client index that denotes the topic shared by all clients. */
enum { BROKER_WIRE_SHARED_TOPIC = BROKER_WIRE_MAX_CLIENTS - 1 };

/* Writes at `out` the frames that connect `client` and subscribe it to its own topic. Returns the end of the output. */
uint8_t *broker_wire_encode_subscribe(enum broker_kind kind, uint32_t client, bool include_shared_topic, uint8_t *out);

/* Writes at `out` a frame for the topic of client `to`, and returns its end. The caller fills `payload_size` bytes at
 * `*payload`. */
uint8_t *broker_wire_encode_publish(enum broker_kind kind, uint32_t to, size_t payload_size, uint8_t *out,
                                    uint8_t **payload);

enum broker_wire_type {
    BROKER_WIRE_INCOMPLETE,
    BROKER_WIRE_MESSAGE,
    BROKER_WIRE_SUBSCRIBED,
    BROKER_WIRE_PING,
    BROKER_WIRE_OTHER,
    BROKER_WIRE_INVALID
};

struct broker_wire_frame {
    enum broker_wire_type type;
    size_t length;
    const uint8_t *payload;
};

/* Parses the first frame in `bytes`. Every message must have a payload of `payload_size` bytes. */
struct broker_wire_frame broker_wire_parse_frame(enum broker_kind kind, const uint8_t *bytes, size_t length,
                                                 size_t payload_size);

#define BROKER_WIRE_PONG "PONG\r\n"

#endif
