/* Fuzzes the write-ahead log's reader. The input is a script that builds up to LOG_MAX_SEGMENTS segments from records
 * with valid checksums, raw bytes, bit flips and truncations. Replay must pass only well-formed changes, and must
 * report no corruption in a log that only lost its tail. */
#include <sys/mman.h>
#include <unistd.h>

#include "fuzz/fuzz.h"
#include "server/store/engine/wal/log_format.h"

enum script_operation {
    START_SEGMENT,
    APPEND_CHANGES,      /* a chunk is the payload */
    APPEND_COMMIT,       /* a chunk is the payload */
    APPEND_VALID_CHANGE, /* a byte is the value's length in units of 2 KiB, to cross the reader's window */
    APPEND_HEADER,       /* a chunk is the header before its checksum */
    APPEND_RAW_BYTES,
    FLIP_BIT,
    TRUNCATE_SEGMENT,
    OPERATION_COUNT
};

constexpr size_t MAX_SEGMENT_BYTES = 3 << 20;
constexpr struct segment_id FIRST_SEGMENT = {.log_id = 0x0123456789abcdef, .number = 1};

struct log_builder {
    struct log_reader reader; /* the finished segments */
    size_t length, committed_length;
    uint64_t checksum;
    bool may_be_corrupt;
};

static uint8_t segment_bytes[MAX_SEGMENT_BYTES];

/* Appends `length` bytes and zero padding, unless they exceed MAX_SEGMENT_BYTES. */
static void append_bytes(struct log_builder *builder, const uint8_t *bytes, size_t length) {
    size_t size = roundup(length, (size_t)RECORD_ALIGNMENT);
    if (size > MAX_SEGMENT_BYTES - builder->length) {
        builder->may_be_corrupt = true;
        return;
    }
    memset(byte_span_copy(segment_bytes + builder->length, (struct byte_span){bytes, length}), 0, size - length);
    builder->length += size;
}

/* Appends `header` after setting its checksum. */
static void append_header(struct log_builder *builder, uint8_t header[RECORD_HEADER_BYTES]) {
    struct segment_id segment = {FIRST_SEGMENT.log_id, FIRST_SEGMENT.number + builder->reader.count};
    store_be64(header + RECORD_HEADER_CHECKSUM_AT, record_checksum_header(header, segment, builder->length));
    append_bytes(builder, header, RECORD_HEADER_BYTES);
}

static void append_record(struct log_builder *builder, enum record_kind kind, struct input payload) {
    uint8_t header[RECORD_HEADER_BYTES];
    builder->checksum = XXH3_64bits_withSeed(payload.bytes, payload.length, builder->checksum);
    store_be32(header + RECORD_KIND_AT, kind);
    store_be32(header + RECORD_LENGTH_AT, (uint32_t)payload.length);
    store_be64(header + RECORD_TRANSACTION_AT, builder->committed_length);
    store_be64(header + RECORD_PAYLOAD_CHECKSUM_AT, builder->checksum);
    append_header(builder, header);
    append_bytes(builder, payload.bytes, payload.length);
    if (kind != RECORD_CHANGES)
        builder->committed_length = builder->length;
}

static void append_valid_change(struct log_builder *builder, uint32_t value_length) {
    static uint8_t change[RECORD_MAX_PAYLOAD] = {[CHANGE_TABLE_AT] = TABLE_VALUES};
    store_be16(change + CHANGE_KEY_LENGTH_AT, 1);
    store_be32(change + CHANGE_VALUE_LENGTH_AT, value_length);
    append_record(builder, RECORD_COMMIT, (struct input){change, CHANGE_HEADER_BYTES + 1 + (size_t)value_length});
}

static void start_segment(struct log_builder *builder) {
    uint8_t previous_length[sizeof(uint64_t)];
    store_be64(previous_length, builder->committed_length);
    builder->length = builder->committed_length = 0;
    builder->checksum = 0;
    append_record(builder, RECORD_SEGMENT_START, (struct input){previous_length, sizeof previous_length});
}

static void finish_segment(struct log_builder *builder) {
    int fd = memfd_create("segment", MFD_CLOEXEC);
    CHECK(fd >= 0 && write(fd, segment_bytes, builder->length) == (ssize_t)builder->length);
    builder->reader.fds[builder->reader.count++] = fd;
}

/* Consumes two bytes, and returns a number below `bound`, or 0 if that is 0. */
static size_t read_offset(struct input *input, size_t bound) {
    size_t offset = (size_t)input_read_byte(input) << 8;
    offset |= input_read_byte(input);
    return bound > 0 ? offset % bound : 0;
}

static void run_operation(struct log_builder *builder, struct input *input) {
    enum script_operation operation = input_read_byte(input) % OPERATION_COUNT;
    switch (operation) {
    case START_SEGMENT:
        if (builder->reader.count + 1 < LOG_MAX_SEGMENTS) {
            finish_segment(builder);
            start_segment(builder);
        }
        return;
    case APPEND_VALID_CHANGE:
        append_valid_change(builder, (uint32_t)input_read_byte(input) << 11);
        return;
    case APPEND_CHANGES:
    case APPEND_COMMIT:
        append_record(builder, operation == APPEND_COMMIT ? RECORD_COMMIT : RECORD_CHANGES, input_read_chunk(input));
        break;
    case APPEND_HEADER: {
        uint8_t header[RECORD_HEADER_BYTES] = {};
        struct input chunk = input_read_chunk(input);
        byte_span_copy(header, (struct byte_span){chunk.bytes, MIN(chunk.length, sizeof header)});
        append_header(builder, header);
        break;
    }
    case APPEND_RAW_BYTES: {
        struct input chunk = input_read_chunk(input);
        append_bytes(builder, chunk.bytes, chunk.length);
        break;
    }
    case FLIP_BIT: {
        size_t offset = read_offset(input, builder->length);
        segment_bytes[offset] ^= (uint8_t)(1 << input_read_byte(input) % 8);
        break;
    }
    default:
        builder->length -= read_offset(input, builder->length);
        if (input->length == 0 && builder->length >= SEGMENT_START_BYTES)
            return; /* a torn tail */
    }
    builder->may_be_corrupt = true;
}

static int check_change(void *, const struct row_change *change) {
    CHECK(change->table < TABLE_END && change->key.length > 0 && change->key.length <= ROW_MAX_KEY);
    CHECK(change->value.length <= (change->is_deletion ? 0 : RECORD_MAX_PAYLOAD));
    fuzz_read_bytes(change->key.data, change->key.length);
    if (change->value.length > 0)
        fuzz_read_bytes(change->value.data + change->value.length - 1, 1);
    return 0;
}

static void ignore_event(void *) {}

void fuzz_run_input(struct input input) {
    struct log_builder builder = {.reader = {.directory = "/nonexistent", .first = FIRST_SEGMENT}};
    start_segment(&builder);
    while (input.length > 0)
        run_operation(&builder, &input);
    finish_segment(&builder);
    int result = log_replay(&builder.reader, &(struct log_visitor){check_change, ignore_event, ignore_event, nullptr});
    CHECK(result == 0 || (result == RESULT_LOG_CORRUPT && builder.may_be_corrupt));
    log_close_reader(&builder.reader);
}

void fuzz_write_seeds(void) {
    static const uint8_t put[] = {TABLE_VALUES, 0, 1, 0, 0, 0, 2, 'k', 'v', 'v'};
    static const uint8_t deletion[] = {TABLE_MAIL, 0, 1, 0xff, 0xff, 0xff, 0xff, 'k'};
    SEED(APPEND_CHANGES);
    seed_append_chunk(put, sizeof put);
    SEED(APPEND_COMMIT);
    seed_append_chunk(deletion, sizeof deletion);
    SEED(APPEND_COMMIT, 0, 0, START_SEGMENT, APPEND_VALID_CHANGE, 0);
    seed_finish();
    SEED(APPEND_VALID_CHANGE, 0, APPEND_VALID_CHANGE, 1, TRUNCATE_SEGMENT, 0, 9);
    seed_finish();
    SEED(APPEND_VALID_CHANGE, 0, APPEND_VALID_CHANGE, 0, FLIP_BIT, 0, 50, 3);
    seed_finish();
    SEED(APPEND_HEADER, 0, 8, 'W', 'A', 'L', 'C', 0, 0x10, 0, 0, APPEND_RAW_BYTES, 0, 1, 0xff);
    seed_finish();
    for (size_t i = 0; i < 5; i++)
        SEED(APPEND_VALID_CHANGE, 255);
    seed_finish();
}
