#include "loadtest/compare/broker_wire.h"

#include <stdlib.h>

#include "proto/wire/frame.h"

enum {
    TOPIC_BYTES = 4,
    MQTT_TOPIC_FIELD_BYTES = 2 + TOPIC_BYTES,
    MQTT_CONNECT = 0x10,
    MQTT_CONNACK = 0x20,
    MQTT_PUBLISH = 0x30,
    MQTT_SUBSCRIBE = 0x82,
    MQTT_SUBACK = 0x90,
};

#define WRITE_LITERAL(out, literal) ((uint8_t *)mempcpy(out, literal, sizeof(literal) - 1))

static uint8_t *write_topic(uint8_t *out, uint32_t client) {
    for (int i = 0; i < TOPIC_BYTES; i++, client /= 32)
        *out++ = (uint8_t)"abcdefghijklmnopqrstuvwxyz012345"[client % 32];
    return out;
}

static uint8_t *write_decimal(uint8_t *out, size_t number) {
    size_t digits = 1;
    for (size_t rest = number; rest >= 10; rest /= 10)
        digits++;
    for (size_t i = digits; i > 0; i--, number /= 10)
        out[i - 1] = (uint8_t)('0' + number % 10);
    return out + digits;
}

static uint8_t *write_mqtt_header(uint8_t *out, uint8_t type, size_t length) {
    *out++ = type;
    for (; length > 127; length >>= 7)
        *out++ = (uint8_t)(length | 128);
    *out++ = (uint8_t)length;
    return out;
}

static uint8_t *write_mqtt_topic(uint8_t *out, uint32_t client) {
    store_be16(out, TOPIC_BYTES);
    return write_topic(out + 2, client);
}

uint8_t *broker_wire_encode_subscribe(enum broker_kind kind, uint32_t client, bool include_shared_topic, uint8_t *out) {
    if (kind == BROKER_NATS) {
        out = WRITE_LITERAL(out, "CONNECT {\"verbose\":false,\"pedantic\":false}\r\nSUB ");
        if (include_shared_topic)
            out = WRITE_LITERAL(write_topic(out, BROKER_WIRE_SHARED_TOPIC), " 2\r\nSUB ");
        return WRITE_LITERAL(write_topic(out, client), " 1\r\nPING\r\n");
    }
    static const char connect_header[] = "\0\4MQTT\4\2\0\0"; /* version 3.1.1, a clean session, no keepalive */
    out = write_mqtt_header(out, MQTT_CONNECT, sizeof connect_header - 1 + MQTT_TOPIC_FIELD_BYTES);
    out = write_mqtt_topic(WRITE_LITERAL(out, connect_header), client);
    out = write_mqtt_header(out, MQTT_SUBSCRIBE, 2 + (include_shared_topic ? 2U : 1U) * (MQTT_TOPIC_FIELD_BYTES + 1));
    out = WRITE_LITERAL(write_mqtt_topic(WRITE_LITERAL(out, "\0\1"), client), "\0"); /* packet id, topic, QoS 0 */
    return include_shared_topic ? WRITE_LITERAL(write_mqtt_topic(out, BROKER_WIRE_SHARED_TOPIC), "\0") : out;
}

/* Returns the size of a forwarder frame, which is padded to match a relay record with the same payload. */
static size_t get_forwarder_frame_size(size_t payload_size) {
    return suite_get_record_bytes(suite_find_by_id(SUITE_SCHEME2), MESSAGE_PREFIX_BYTES + payload_size);
}

uint8_t *broker_wire_encode_publish(enum broker_kind kind, uint32_t to, size_t payload_size, uint8_t *out,
                                    uint8_t **payload) {
    if (kind == BROKER_FORWARDER) {
        store_be16(out + FORWARDER_LENGTH_OFFSET, (uint16_t)get_forwarder_frame_size(payload_size));
        store_be16(out + FORWARDER_RECEIVER_OFFSET, (uint16_t)to);
        *payload = out + FORWARDER_HEADER_BYTES;
        return out + get_forwarder_frame_size(payload_size);
    }
    if (kind == BROKER_MOSQUITTO)
        out = write_mqtt_topic(write_mqtt_header(out, MQTT_PUBLISH, MQTT_TOPIC_FIELD_BYTES + payload_size), to);
    if (kind == BROKER_NATS)
        out = WRITE_LITERAL(
            write_decimal(WRITE_LITERAL(write_topic(WRITE_LITERAL(out, "PUB "), to), " "), payload_size), "\r\n");
    *payload = out;
    return kind == BROKER_NATS ? WRITE_LITERAL(out + payload_size, "\r\n") : out + payload_size;
}

static struct broker_wire_frame parse_mqtt_frame(const uint8_t *bytes, size_t length, size_t payload_size) {
    size_t body_length = 0, offset = 1;
    for (bool more = true; more; offset++) {
        if (offset >= length || offset > 4)
            return (struct broker_wire_frame){.type = offset > 4 ? BROKER_WIRE_INVALID : BROKER_WIRE_INCOMPLETE};
        body_length |= (size_t)(bytes[offset] & 127) << 7 * (offset - 1);
        more = bytes[offset] & 128;
    }
    enum broker_wire_type type = bytes[0] == MQTT_PUBLISH && body_length == MQTT_TOPIC_FIELD_BYTES + payload_size
                                     ? BROKER_WIRE_MESSAGE
                                 : bytes[0] == MQTT_SUBACK  ? BROKER_WIRE_SUBSCRIBED
                                 : bytes[0] == MQTT_CONNACK ? BROKER_WIRE_OTHER
                                                            : BROKER_WIRE_INVALID;
    return (struct broker_wire_frame){type, offset + body_length,
                                      type == BROKER_WIRE_MESSAGE ? bytes + offset + MQTT_TOPIC_FIELD_BYTES : NULL};
}

static struct broker_wire_frame parse_nats_frame(const uint8_t *bytes, size_t length, size_t payload_size) {
    const uint8_t *end = memchr(bytes, '\n', length);
    if (end == NULL)
        return (struct broker_wire_frame){.type = BROKER_WIRE_INCOMPLETE};
    size_t line_length = (size_t)(end + 1 - bytes);
    if (line_length <= 4)
        return (struct broker_wire_frame){.type = BROKER_WIRE_INVALID};
    if (memcmp(bytes, "MSG ", 4) == 0) /* a wrong size is detected as a corrupt payload or an invalid next line */
        return (struct broker_wire_frame){BROKER_WIRE_MESSAGE, line_length + payload_size + 2, end + 1};
    enum broker_wire_type type = memcmp(bytes, "PONG", 4) == 0   ? BROKER_WIRE_SUBSCRIBED
                                 : memcmp(bytes, "PING", 4) == 0 ? BROKER_WIRE_PING
                                 : memcmp(bytes, "INFO", 4) == 0 ? BROKER_WIRE_OTHER
                                                                 : BROKER_WIRE_INVALID;
    return (struct broker_wire_frame){type, line_length, NULL};
}

struct broker_wire_frame broker_wire_parse_frame(enum broker_kind kind, const uint8_t *bytes, size_t length,
                                                 size_t payload_size) {
    struct broker_wire_frame frame = kind == BROKER_MOSQUITTO ? parse_mqtt_frame(bytes, length, payload_size)
                                     : kind == BROKER_NATS
                                         ? parse_nats_frame(bytes, length, payload_size)
                                         : (struct broker_wire_frame){BROKER_WIRE_MESSAGE, payload_size, bytes};
    if (kind == BROKER_FORWARDER)
        frame = (struct broker_wire_frame){BROKER_WIRE_MESSAGE, get_forwarder_frame_size(payload_size),
                                           bytes + FORWARDER_HEADER_BYTES};
    if (frame.type != BROKER_WIRE_INVALID && frame.length > length)
        frame.type = BROKER_WIRE_INCOMPLETE;
    return frame;
}
