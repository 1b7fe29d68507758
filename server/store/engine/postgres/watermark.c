#include "server/store/engine/postgres/watermark.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/bytes.h"
#include "common/textfile.h"
#include "server/base/log.h"

/* The file's content: a commit_position in big-endian, and a checksum that detects a torn write. */
struct saved_position {
    uint8_t epoch[8], commit_count[8], last_number[8];
    uint8_t checksum[crypto_shorthash_BYTES];
};

static struct saved_position encode_position(struct commit_position position) {
    static const uint8_t key[crypto_shorthash_KEYBYTES];
    struct saved_position saved;
    store_be64(saved.epoch, position.epoch);
    store_be64(saved.commit_count, position.commit_count);
    store_be64(saved.last_number, position.last_number);
    crypto_shorthash(saved.checksum, (const uint8_t *)&saved, offsetof(struct saved_position, checksum), key);
    return saved;
}

static void log_save_error() {
    log_rate_limited("watermark",
                     "cannot write postgres.position in the state directory: %s; a rollback of the database "
                     "while this node is stopped will not be detected",
                     strerror(errno));
}

void watermark_open(struct watermark *watermark, const char *directory) {
    *watermark = (struct watermark){.report_path = directory_get_state_path(directory, "postgres.rollback")};
    watermark->fd =
        open(directory_get_state_path(directory, "postgres.position").text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (watermark->fd < 0)
        log_save_error();
    if (watermark_is_rollback_reported(watermark))
        log_message(LOG_LEVEL_WARNING, "the database in store.url was rolled back; read and delete %s",
                    watermark->report_path.text);
    struct saved_position saved;
    if (watermark->fd < 0 || pread(watermark->fd, &saved, sizeof saved, 0) != sizeof saved)
        return;
    struct commit_position position = {load_be64(saved.epoch), load_be64(saved.commit_count),
                                       load_be64(saved.last_number)};
    struct saved_position expected = encode_position(position);
    if (memcmp(&saved, &expected, sizeof saved) == 0)
        watermark->position = position;
}

void watermark_close(struct watermark *watermark) {
    if (watermark->fd >= 0)
        close(watermark->fd);
}

void watermark_update(struct watermark *watermark, struct commit_position position) {
    position.last_number = MAX(position.last_number, watermark->position.last_number);
    if (memcmp(&position, &watermark->position, sizeof position) == 0)
        return;
    watermark->position = position;
    struct saved_position saved = encode_position(position);
    if (watermark->fd >= 0 && pwrite(watermark->fd, &saved, sizeof saved, 0) != sizeof saved)
        log_save_error();
}

void watermark_report_rollback(struct watermark *watermark, uint64_t lost_commit_count) {
    struct error report;
    error_format(&report,
                 "the database in store.url was rolled back by a failover or a restore: it lacks at least %" PRIu64
                 " commits that this node has observed, and their messages and values are lost\n",
                 lost_commit_count);
    size_t length = strlen(report.text);
    bool is_saved =
        textfile_write(watermark->report_path.text, report.text, length, 0600, TEXTFILE_REPLACE, &(struct error){});
    watermark->has_unsaved_report = !is_saved;
    log_message(LOG_LEVEL_ERROR, "%.*s; to clear the health warning, %s %s", (int)length - 1, report.text,
                is_saved ? "delete" : "restart this node, which cannot write", watermark->report_path.text);
}

bool watermark_is_rollback_reported(const struct watermark *watermark) {
    return watermark->has_unsaved_report || access(watermark->report_path.text, F_OK) == 0;
}
