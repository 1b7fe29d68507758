#include "server/base/log.h"

#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "common/bytes.h"
#include "common/clock.h"
#include "common/error.h"
#include "common/utf8.h"
#include "server/base/spool.h"

enum {
    LOG_TEXT_BYTES = ERROR_TEXT_MAX + 160,
    LOG_QUEUE_BYTES = 64 << 10,
    LOG_MAX_TOPICS = 64,
    LOG_BURST = 5,
    LOG_PERIOD_S = 30, /* a topic's token bucket gains one line per period */
};

struct line {
    uint64_t time_us;
    enum log_level level;
    bool json;
    const char *topic; /* or NULL */
    uint64_t suppressed;
    char text[LOG_TEXT_BYTES];
};

struct topic {
    const char *name;
    uint64_t charged_until_s, suppressed;
};

static struct {
    pthread_mutex_t mutex;
    struct spool *spool; /* NULL while the calling threads write directly */
    bool json;
    uint64_t suppressed;
    struct topic topics[LOG_MAX_TOPICS];
} state = {.mutex = PTHREAD_MUTEX_INITIALIZER};

static size_t format_json(const struct line *line, const char *time, const char *level, char *out, size_t size) {
    json_t *object =
        json_pack("{s:s, s:s, s:s, s:s*, s:o*}", "time", time, "level", level, "message", line->text, "topic",
                  line->topic, "left_out", line->suppressed > 0 ? json_integer((json_int_t)line->suppressed) : NULL);
    size_t length = json_dumpb(object, out, size, JSON_COMPACT);
    json_decref(object);
    return length < size ? length : 0;
}

/* Formats `line` and writes it to standard error. False if the write fails or is short. */
static bool write_line(struct line *line) {
    static const char *const levels[] = {"info", "warning", "error"};
    char time[40], out[3 * LOG_TEXT_BYTES];
    struct tm fields;
    size_t length =
        strftime(time, sizeof time, "%FT%T", gmtime_r(&(time_t){(time_t)(line->time_us / 1000000)}, &fields));
    snprintf(time + length, sizeof time - length, ".%03uZ", (unsigned)(line->time_us / 1000 % 1000));
    utf8_sanitize(line->text);
    if (line->json) {
        length = format_json(line, time, levels[line->level], out, sizeof out);
    } else {
        length = (size_t)sprintf(out, "%s %s: %s", time, levels[line->level], line->text);
        if (line->suppressed > 0)
            length += (size_t)sprintf(out + length, " (%" PRIu64 " similar lines suppressed)", line->suppressed);
    }
    out[length++] = '\n';
    return TEMP_FAILURE_RETRY(write(STDERR_FILENO, out, length)) == (ssize_t)length;
}

/* The spool's writer. Returns the number of lines in `batch` that could not be written. */
static uint64_t write_lines(void *, struct spool_batch *batch) {
    uint64_t dropped = 0;
    size_t length;
    for (const void *record; (record = spool_batch_next(batch, &length)) != nullptr;) {
        struct line line;
        memcpy(&line, record, sizeof line);
        dropped += !write_line(&line);
    }
    return dropped;
}

static void submit_line(struct line *line) {
    line->time_us = clock_wall_us();
    pthread_mutex_lock(&state.mutex);
    bool has_spool = state.spool != nullptr;
    line->json = state.json;
    if (has_spool)
        spool_add_record(state.spool, line, sizeof *line);
    pthread_mutex_unlock(&state.mutex);
    if (!has_spool)
        write_line(line);
}

void log_message(enum log_level level, const char *format, ...) {
    struct line line = {.level = level};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line.text, sizeof line.text, format, arguments);
    va_end(arguments);
    submit_line(&line);
}

/* Returns whether topic `name` is within its rate limit, and if so sets `*suppressed` to the lines suppressed since its
 * last one. Topics that do not fit in the table share its last entry. */
static bool try_charge_topic(const char *name, uint64_t *suppressed) {
    uint64_t now_s = clock_read_ns(CLOCK_MONOTONIC_COARSE) / 1000000000;
    pthread_mutex_lock(&state.mutex);
    struct topic *topic = state.topics;
    while (topic < state.topics + LOG_MAX_TOPICS - 1 && topic->name != NULL && strcmp(topic->name, name) != 0)
        topic++;
    topic->name = name;
    bool is_allowed = topic->charged_until_s <= now_s + (LOG_BURST - 1) * LOG_PERIOD_S;
    if (is_allowed) {
        topic->charged_until_s = MAX(topic->charged_until_s, now_s) + LOG_PERIOD_S;
        *suppressed = topic->suppressed;
        topic->suppressed = 0;
    } else {
        topic->suppressed++;
        state.suppressed++;
    }
    pthread_mutex_unlock(&state.mutex);
    return is_allowed;
}

void log_rate_limited(const char *topic, const char *format, ...) {
    uint64_t suppressed;
    if (!try_charge_topic(topic, &suppressed))
        return;
    struct line line = {.level = LOG_LEVEL_WARNING, .topic = topic, .suppressed = suppressed};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line.text, sizeof line.text, format, arguments);
    va_end(arguments);
    submit_line(&line);
}

bool log_start(void) {
    struct spool *spool = spool_start((struct spool_writer){.write = write_lines, .capacity = LOG_QUEUE_BYTES});
    pthread_mutex_lock(&state.mutex);
    state.spool = spool;
    pthread_mutex_unlock(&state.mutex);
    return spool != nullptr;
}

void log_stop(void) {
    pthread_mutex_lock(&state.mutex);
    struct spool *spool = state.spool;
    state.spool = nullptr;
    pthread_mutex_unlock(&state.mutex);
    spool_stop(spool);
}

void log_set_json(bool use_json) {
    pthread_mutex_lock(&state.mutex);
    state.json = use_json;
    pthread_mutex_unlock(&state.mutex);
}

struct log_counts log_get_counts(void) {
    pthread_mutex_lock(&state.mutex);
    struct log_counts counts = {state.suppressed, state.spool != nullptr ? spool_get_counts(state.spool).dropped : 0};
    pthread_mutex_unlock(&state.mutex);
    return counts;
}
