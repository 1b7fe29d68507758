/* Replays the write-ahead log, and tells a torn last transaction from corruption. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "server/store/engine/wal/log_format.h"

constexpr size_t WINDOW_BYTES = 2 * (size_t)RECORD_MAX_PAYLOAD;

/* One segment, read through a window that holds any whole record. */
struct segment_reader {
    struct segment_id id;
    int fd;
    int error;           /* errno of a failed read, or 0 */
    bool has_end_record; /* so the next segment was created */
    uint8_t *window;
    uint64_t window_offset;
    size_t window_length;
};

struct record {
    enum record_kind kind;
    uint64_t transaction_offset, checksum;
    struct byte_span payload;
};

/* Returns the `length` bytes at `offset`, valid until the next call, or NULL if the file ends first or a read fails. */
static const uint8_t *read_bytes(struct segment_reader *reader, uint64_t offset, size_t length) {
    if (offset < reader->window_offset || offset + length > reader->window_offset + reader->window_length) {
        reader->window_offset = offset;
        reader->window_length = 0;
        while (reader->window_length < length) {
            ssize_t count = TEMP_FAILURE_RETRY(pread(reader->fd, reader->window + reader->window_length,
                                                     WINDOW_BYTES - reader->window_length,
                                                     (off_t)(offset + reader->window_length)));
            if (count < 0)
                reader->error = errno;
            if (count <= 0)
                return nullptr;
            reader->window_length += (size_t)count;
        }
    }
    return reader->window + (offset - reader->window_offset);
}

/* Decodes `header`, which is at `offset`, into *record, except for payload.data. False unless it is valid. */
static bool parse_header(const struct segment_reader *reader, const uint8_t *header, uint64_t offset,
                         struct record *record) {
    *record = (struct record){.kind = load_be32(header + RECORD_KIND_AT),
                              .transaction_offset = load_be64(header + RECORD_TRANSACTION_AT),
                              .checksum = load_be64(header + RECORD_PAYLOAD_CHECKSUM_AT),
                              .payload.length = load_be32(header + RECORD_LENGTH_AT)};
    return (offset == 0 ? record->kind == RECORD_SEGMENT_START && record->payload.length == sizeof(uint64_t)
                        : record->kind == RECORD_CHANGES || record->kind == RECORD_COMMIT) &&
           record->payload.length <= RECORD_MAX_PAYLOAD &&
           load_be64(header + RECORD_HEADER_CHECKSUM_AT) == record_checksum_header(header, reader->id, offset);
}

/* Reads the record at `offset`. False unless it is whole, and follows one whose checksum is `previous_checksum`. */
static bool read_record(struct segment_reader *reader, uint64_t offset, uint64_t previous_checksum,
                        struct record *record) {
    const uint8_t *header = read_bytes(reader, offset, RECORD_HEADER_BYTES);
    if (header == nullptr || !parse_header(reader, header, offset, record))
        return false;
    record->payload.data = read_bytes(reader, offset + RECORD_HEADER_BYTES, record->payload.length);
    return record->payload.data != nullptr &&
           XXH3_64bits_withSeed(record->payload.data, record->payload.length, previous_checksum) == record->checksum;
}

/* Whether a transaction began after `offset`, which proves that the bytes at `offset` had been synced. */
static bool has_later_transaction(struct segment_reader *reader, uint64_t offset) {
    const uint8_t *header;
    struct record record;
    for (uint64_t at = offset; (header = read_bytes(reader, at, RECORD_HEADER_BYTES)) != nullptr;
         at += RECORD_ALIGNMENT)
        if (parse_header(reader, header, at, &record) && record.transaction_offset > offset)
            return true;
    return false;
}

static int apply_changes(struct byte_span payload, const struct log_visitor *visitor) {
    for (size_t offset = 0; offset < payload.length;) {
        const uint8_t *bytes = payload.data + offset;
        if (payload.length - offset < CHANGE_HEADER_BYTES)
            return RESULT_LOG_CORRUPT;
        size_t key_length = load_be16(bytes + CHANGE_KEY_LENGTH_AT);
        bool is_deletion = load_be32(bytes + CHANGE_VALUE_LENGTH_AT) == CHANGE_DELETION;
        size_t value_length = is_deletion ? 0 : load_be32(bytes + CHANGE_VALUE_LENGTH_AT);
        offset += CHANGE_HEADER_BYTES + key_length + value_length;
        if (offset > payload.length || bytes[CHANGE_TABLE_AT] >= TABLE_END || key_length == 0 ||
            key_length > ROW_MAX_KEY)
            return RESULT_LOG_CORRUPT;
        const uint8_t *key = bytes + CHANGE_HEADER_BYTES;
        struct row_change change = {
            bytes[CHANGE_TABLE_AT], {key, key_length}, {key + key_length, value_length}, is_deletion};
        int result = visitor->apply(visitor->context, &change);
        if (result != 0)
            return result;
    }
    return 0;
}

/* Replays one segment. *committed_length is the previous segment's valid length on entry, or UINT64_MAX if that was
 * not read, and this one's on return. */
static int replay_segment(struct segment_reader *reader, const struct log_visitor *visitor,
                          uint64_t *committed_length) {
    uint64_t previous_length = *committed_length, checksum = 0;
    *committed_length = 0;
    for (uint64_t offset = 0;;) {
        struct record record;
        if (!read_record(reader, offset, checksum, &record)) {
            if (reader->error != 0 || !has_later_transaction(reader, offset))
                return reader->error;
            reader->window_length = 0; /* A running relay may have completed the record meanwhile. */
            if (!read_record(reader, offset, checksum, &record))
                return reader->error != 0 ? reader->error : RESULT_LOG_CORRUPT;
        }
        int result = record.kind != RECORD_SEGMENT_START                ? apply_changes(record.payload, visitor)
                     : load_be64(record.payload.data) > previous_length ? RESULT_LOG_CORRUPT
                                                                        : 0;
        if (result != 0)
            return result;
        checksum = record.checksum;
        reader->has_end_record = record.payload.length == 0;
        offset += RECORD_HEADER_BYTES + roundup(record.payload.length, (size_t)RECORD_ALIGNMENT);
        if (record.kind != RECORD_CHANGES) {
            visitor->commit(visitor->context);
            *committed_length = offset;
        }
    }
}

static bool is_unlinked(int fd) {
    struct stat status;
    return fstat(fd, &status) == 0 && status.st_nlink == 0;
}

/* Whether the segment after `segment` is absent, although no checkpoint has deleted it: that deletes `segment` first.
 */
static bool is_next_segment_lost(const struct segment_reader *segment, const char *directory) {
    struct segment_id next = {segment->id.log_id, segment->id.number + 1};
    return !path_exists(log_get_segment_path(directory, next).text) && !is_unlinked(segment->fd);
}

int log_replay(const struct log_reader *reader, const struct log_visitor *visitor) {
    uint8_t *window = malloc(WINDOW_BYTES);
    int result = window != nullptr ? 0 : ENOMEM;
    uint64_t committed_length = UINT64_MAX;
    for (size_t i = 0; result == 0 && i < reader->count; i++) {
        struct segment_reader segment = {
            .id = {reader->first.log_id, reader->first.number + i}, .fd = reader->fds[i], .window = window};
        result = replay_segment(&segment, visitor, &committed_length);
        visitor->end_segment(visitor->context);
        if (result == 0 && i == 0 && committed_length == 0)
            result = RESULT_LOG_CORRUPT; /* Its first record was synced before store.mdb named it. */
        if (result == 0 && i + 1 == reader->count && segment.has_end_record &&
            is_next_segment_lost(&segment, reader->directory))
            result = RESULT_LOG_CORRUPT;
    }
    free(window);
    return result;
}

int log_open_segments(struct log_reader *reader) {
    while (reader->count < LOG_MAX_SEGMENTS) {
        struct segment_id segment = {reader->first.log_id, reader->first.number + reader->count};
        int fd = open(log_get_segment_path(reader->directory, segment).text, O_RDONLY | O_CLOEXEC);
        if (fd < 0 && errno != ENOENT)
            return errno;
        if (fd < 0)
            return reader->count == 0 || is_unlinked(reader->fds[reader->count - 1]) ? RESULT_LOG_MISSING : 0;
        reader->fds[reader->count++] = fd;
    }
    return 0;
}

int log_sync_segments(const struct log_reader *reader) {
    for (size_t i = 0; i < reader->count; i++)
        if (fdatasync(reader->fds[i]) != 0)
            return errno;
    return 0;
}

void log_close_reader(struct log_reader *reader) {
    while (reader->count > 0)
        close(reader->fds[--reader->count]);
}
