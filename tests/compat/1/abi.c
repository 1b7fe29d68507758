/* libthrong.so.0 as first released. */
#include <assert.h>

#include "client/throng.h"

#define IS(constant, value) static_assert((constant) == (value), #constant)
#define FIELD(type, field, offset, size)                                                                               \
    static_assert(sizeof(void *) != 8 || (offsetof(struct type, field) == (offset) &&                                  \
                                          sizeof(__typeof__(((struct type *)0)->field)) == (size)),                    \
                  #field)

IS(THRONG_MAX_PAYLOAD, 32768);
IS(THRONG_MAX_KEY, 255);
IS(THRONG_PUBLIC_KEY_TEXT, 65);
IS(THRONG_ERROR_TEXT, 640);
IS(THRONG_OK, 0);
IS(THRONG_ERR_AGAIN, 1);
IS(THRONG_ERR_NOMEM, 2);
IS(THRONG_ERR_INVALID, 3);
IS(THRONG_ERR_TOO_LARGE, 4);
IS(THRONG_ERR_CLOSED, 5);
IS(THRONG_ERR_NETWORK, 6);
IS(THRONG_ERR_REFUSED, 7);
IS(THRONG_ERR_OFFLINE, 8);
IS(THRONG_ERR_TIMEOUT, 9);
IS(THRONG_ERR_MISSING, 10);
IS(THRONG_ERR_RESET, 11);
IS(THRONG_EVENT_CONNECTED, 0);
IS(THRONG_EVENT_DISCONNECTED, 1);
IS(THRONG_EVENT_CLOSED, 2);
IS(THRONG_EVENT_MESSAGE, 3);
IS(THRONG_EVENT_DELIVERED, 4);
IS(THRONG_EVENT_UNDELIVERED, 5);
IS(THRONG_EVENT_UNCONFIRMED, 6);
IS(THRONG_EVENT_WRITABLE, 7);
IS(THRONG_EVENT_NAME, 8);
IS(THRONG_EVENT_PORTS_OPENED, 9);
IS(THRONG_EVENT_PORT_CLOSED, 10);
IS(THRONG_EVENT_STORE, 11);
IS(THRONG_EVENT_STREAM_REQUESTED, 12);
IS(THRONG_EVENT_STREAM_OPENED, 13);
IS(THRONG_EVENT_STREAM_DATA, 14);
IS(THRONG_EVENT_STREAM_ENDED, 15);
IS(THRONG_EVENT_STREAM_WRITABLE, 16);
IS(THRONG_EVENT_STREAM_CLOSED, 17);
IS(THRONG_EVENT_TURNED_AWAY, 18);
IS(THRONG_OPTION_PORT, 0);
IS(THRONG_OPTION_UDP, 1);
IS(THRONG_OPTION_GATEWAY, 2);
IS(THRONG_OPTION_MANUAL_ACK, 3);
IS(THRONG_OPTION_TIMEOUT_MS, 4);
IS(THRONG_SEND_RETRY, 1);
IS(THRONG_SEND_NO_ACK, 2);

/* Callers make these two, so they cannot grow. */
IS(sizeof(struct throng_error), 640);
static_assert(sizeof(void *) != 8 || sizeof(struct throng_address) == 16, "throng_address");

FIELD(throng_error, text, 0, 640);
FIELD(throng_address, name, 0, 8);
FIELD(throng_address, port, 8, 4);
FIELD(throng_event, type, 0, 4);
FIELD(throng_event, status, 4, 4);
FIELD(throng_event, reason, 8, 8);
FIELD(throng_event, text, 16, 8);
FIELD(throng_event, peer, 24, 16);
FIELD(throng_event, port, 40, 4);
FIELD(throng_event, id, 44, 4);
FIELD(throng_event, count, 48, 4);
FIELD(throng_event, wants_ack, 52, 1);
FIELD(throng_event, tag, 56, 8);
FIELD(throng_event, payload, 64, 8);
FIELD(throng_event, length, 72, 8);
FIELD(throng_event, stream, 80, 8);

void (*handler)(struct throng *, const struct throng_event *, void *) = (throng_handler *)0;
const char *(*uses_version)(void) = throng_version;
const char *(*uses_status_text)(enum throng_status) = throng_status_text;
enum throng_status (*uses_profile_load)(const char *, const char *, struct throng_profile **,
                                        struct throng_error *) = throng_profile_load;
enum throng_status (*uses_profile_parse)(const char *, size_t, struct throng_profile **,
                                         struct throng_error *) = throng_profile_parse;
void (*uses_profile_free)(struct throng_profile *) = throng_profile_free;
enum throng_status (*uses_keygen)(const char *, char *, struct throng_error *) = throng_keygen;
enum throng_status (*uses_new)(struct uv_loop_s *, const struct throng_profile *, throng_handler *, void *,
                               struct throng **) = throng_new;
enum throng_status (*uses_set)(struct throng *, enum throng_option, uint32_t) = throng_set;
enum throng_status (*uses_set_suite)(struct throng *, const char *, struct throng_error *) = throng_set_suite;
enum throng_status (*uses_set_relay)(struct throng *, const char *, struct throng_error *) = throng_set_relay;
enum throng_status (*uses_start)(struct throng *) = throng_start;
void (*uses_close)(struct throng *) = throng_close;
void (*uses_free)(struct throng *) = throng_free;
int (*uses_fd)(const struct throng *) = throng_fd;
int (*uses_timeout)(const struct throng *) = throng_timeout;
void (*uses_process)(struct throng *) = throng_process;
const char *(*uses_name)(const struct throng *) = throng_name;
enum throng_status (*uses_address_parse)(const struct throng *, const char *, struct throng_address *,
                                         struct throng_error *) = throng_address_parse;
enum throng_status (*uses_send)(struct throng *, struct throng_address, const void *, size_t, unsigned,
                                uint64_t) = throng_send;
size_t (*uses_max_payload)(const struct throng *) = throng_max_payload;
enum throng_status (*uses_ack)(struct throng *, uint32_t, struct throng_address, uint32_t) = throng_ack;
void (*uses_pause)(struct throng *, bool) = throng_pause;
enum throng_status (*uses_whois)(struct throng *, uint32_t, uint64_t) = throng_whois;
enum throng_status (*uses_open_ports)(struct throng *, uint32_t, uint32_t) = throng_open_ports;
enum throng_status (*uses_close_port)(struct throng *, uint32_t) = throng_close_port;
enum throng_status (*uses_send_from)(struct throng *, uint32_t, struct throng_address, const void *, size_t, unsigned,
                                     uint64_t) = throng_send_from;
enum throng_status (*uses_put)(struct throng *, const void *, size_t, const void *, size_t, uint64_t) = throng_put;
enum throng_status (*uses_delete)(struct throng *, const void *, size_t, uint64_t) = throng_delete;
enum throng_status (*uses_get)(struct throng *, const char *, const void *, size_t, uint64_t) = throng_get;
enum throng_status (*uses_allow)(struct throng *, const char *, struct throng_error *) = throng_allow;
enum throng_status (*uses_stream_open)(struct throng *, const char *, struct throng_stream **,
                                       struct throng_error *) = throng_stream_open;
void (*uses_stream_accept)(struct throng_stream *) = throng_stream_accept;
void (*uses_stream_set_user)(struct throng_stream *, void *) = throng_stream_set_user;
void *(*uses_stream_user)(const struct throng_stream *) = throng_stream_user;
const char *(*uses_stream_peer)(const struct throng_stream *) = throng_stream_peer;
size_t (*uses_stream_room)(struct throng_stream *) = throng_stream_room;
size_t (*uses_stream_write)(struct throng_stream *, const void *, size_t) = throng_stream_write;
void (*uses_stream_hold)(struct throng_stream *, size_t) = throng_stream_hold;
void (*uses_stream_resume)(struct throng_stream *) = throng_stream_resume;
void (*uses_stream_shutdown)(struct throng_stream *) = throng_stream_shutdown;
void (*uses_stream_reset)(struct throng_stream *, const char *) = throng_stream_reset;

int main(void) {
    return 0;
}
