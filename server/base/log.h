/* The relay's log, written to standard error. Thread-safe. */
#ifndef THRONG_SERVER_BASE_LOG_H
#define THRONG_SERVER_BASE_LOG_H

#include <stdbool.h>
#include <stdint.h>

enum log_level { LOG_LEVEL_INFO, LOG_LEVEL_WARNING, LOG_LEVEL_ERROR };

/* Logs without a rate limit. Use it only for events that a peer cannot trigger. */
__attribute__((format(printf, 2, 3))) void log_message(enum log_level level, const char *format, ...);

/* Logs a warning that a peer can trigger, rate-limited per `topic`, which must be a static string. After a short burst,
 * one line per period is written, with the number suppressed. Never blocks a worker on a slow standard error. */
__attribute__((format(printf, 2, 3))) void log_rate_limited(const char *topic, const char *format, ...);

/* Starts the writer thread. While it is not running, the calling thread writes. Returns false if it cannot start. */
bool log_start(void);

/* Flushes the queued lines and stops the writer thread. */
void log_stop(void);

/* Selects one JSON object per line instead of text. */
void log_set_json(bool use_json);

struct log_counts {
    uint64_t suppressed; /* by log_rate_limited */
    uint64_t dropped;    /* because standard error was not being read */
};
struct log_counts log_get_counts(void);

#endif
