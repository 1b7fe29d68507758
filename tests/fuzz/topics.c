/* Fuzzes a relay that has a store with sealed PUBLISH, SUBSCRIBE and READ records of arbitrary content. Passes the same
 * bytes to the client decoders, and to topic and rights matching. */
#include "fuzz/script.h"
#include "proto/endpoint/internal.h"
#include "proto/wire/publish.h"

enum { KIND_BITS = 3, FLAGS_SHIFT = 2, MAX_PLAINTEXT = 1100 };
enum { AS_PUBLISH, AS_SUBSCRIBE, AS_READ };

static const uint8_t kinds[KIND_BITS + 1] = {FRAME_PUBLISH, FRAME_SUBSCRIBE, FRAME_READ, FRAME_SETTLE};

static struct byte_span span_from_string(const char *string) {
    return (struct byte_span){(const uint8_t *)string, strlen(string)};
}

/* Checks matching invariants. `bytes` is a filter, a newline and a topic. */
static void check_matching(struct byte_span bytes) {
    const uint8_t *newline = bytes.length > 0 ? memchr(bytes.data, '\n', bytes.length) : NULL;
    if (newline == NULL)
        return;
    struct byte_span filter = {bytes.data, (size_t)(newline - bytes.data)};
    struct byte_span topic = {newline + 1, bytes.length - filter.length - 1};
    if (topic_get_error(topic) != NULL)
        return;
    CHECK(filter_get_error(topic) == NULL && filter_matches(topic, topic));
    CHECK(filter_matches(span_from_string("#"), topic) != topic_is_reserved(topic));
    struct byte_span rights = rights_get_effective((struct byte_span){0}, false);
    if (filter_get_error(filter) == NULL && filter_matches(filter, topic) &&
        rights_allow(rights, TOPIC_SUBSCRIBE, span_from_string("a"), topic))
        CHECK(rights_allow(rights, TOPIC_SUBSCRIBE, span_from_string("a"), filter));
}

static void run_decoders(struct byte_span bytes) {
    struct publication publication;
    struct subscribed_record subscribed;
    published_decode(bytes.data, bytes.length, &(struct published_record){0});
    if (publication_decode(bytes.data, bytes.length, &publication))
        CHECK(publication_get_size(&publication) == bytes.length && publication.topic.length <= TOPIC_MAX_BYTES);
    if (!subscribed_decode(bytes.data, bytes.length, &subscribed))
        return;
    fuzz_read_bytes(subscribed.cursor.data, subscribed.cursor.length);
    while (subscribed_pop_value(&subscribed, &publication))
        fuzz_read_bytes(publication.payload.data, publication.payload.length);
}

static void inject_record(struct sim_client *client, uint8_t argument, struct input plaintext) {
    size_t length = MIN(plaintext.length, (size_t)MAX_PLAINTEXT);
    uint8_t *destination;
    run_decoders((struct byte_span){plaintext.bytes, plaintext.length});
    check_matching((struct byte_span){plaintext.bytes, plaintext.length});
    if (endpoint_send_record(client->endpoint, 0, kinds[argument & KIND_BITS], argument >> FLAGS_SHIFT, length,
                             &destination) == ENDPOINT_OK)
        memcpy(destination, plaintext.bytes, length);
}

void fuzz_run_input(struct input input) {
    script_run_with_store(input, inject_record);
}

static void seed_record(uint8_t client, unsigned kind, unsigned flags, const uint8_t *plaintext, size_t length) {
    SEED(OP_BYTES, client, (uint8_t)(kind | flags << FLAGS_SHIFT));
    seed_append_chunk(plaintext, length);
    SEED(OP_ADVANCE, 0, 1);
}

static void seed_subscribe(enum subscribe_action action, const char *filter, unsigned flags) {
    uint8_t plaintext[MAX_PLAINTEXT];
    const struct subscribe_record record = {.id = action, .action = action, .filter = span_from_string(filter)};
    seed_record(0, AS_SUBSCRIBE, flags, plaintext, subscribe_encode(&record, plaintext));
}

static void seed_publish(uint32_t index, const char *topic, unsigned flags) {
    uint8_t plaintext[MAX_PLAINTEXT];
    const struct publish_record record = {
        .position = {7, index, index}, .topic = span_from_string(topic), .payload = span_from_string(topic)};
    seed_record(1, AS_PUBLISH, flags, plaintext, publish_encode(&record, plaintext));
}

void fuzz_write_seeds(void) {
    static const uint8_t connect_modes[] = {SUITE_SCHEME2, SUITE_CLOC | CONNECT_UDP, SUITE_SCHEME_S | CONNECT_GATEWAY};
    static const char *const filters[] = {"a/+/c", "#"};
    uint8_t plaintext[MAX_PLAINTEXT];
    for (size_t i = 0; i < COUNT_OF(filters) * COUNT_OF(connect_modes); i++) {
        const char *filter = filters[i % COUNT_OF(filters)];
        script_seed_start(connect_modes[i / COUNT_OF(filters)]);
        seed_publish(1, "a/b/c", PUBLISH_RETAIN);
        seed_subscribe(ACTION_LIVE, filter, i % 2 ? SUBSCRIBE_NO_LOCAL : 0);
        seed_subscribe(ACTION_FETCH, filter, 0);
        seed_subscribe(ACTION_DURABLE, filter, 0);
        seed_publish(2, "a//c", 0);
        seed_publish(3, "a/d/c", PUBLISH_LIVE_ONLY);
        seed_record(0, AS_READ, 0, plaintext, read_encode(&(struct read_record){1, 0, 0, 0, 3, 500}, plaintext));
        seed_record(0, AS_READ, 0, (const uint8_t *)"a/+/#\na/b/c", strlen("a/+/#\na/b/c"));
        seed_subscribe(i % 2 ? ACTION_END_LIVE : ACTION_END_DURABLE, filter, 0);
        script_seed_finish();
    }
}
