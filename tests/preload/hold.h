/* The files through which a test controls a preloaded library. The variables HOLD and HELD give their paths. */
#ifndef THRONG_TESTS_PRELOAD_HOLD_H
#define THRONG_TESTS_PRELOAD_HOLD_H

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

/* Returns the value of the environment variable `name`. Aborts if it is not set. */
static inline const char *get_required_variable(const char *name) {
    const char *value = getenv(name);
    if (value == nullptr)
        abort();
    return value;
}

static inline bool is_hold_requested() {
    return access(get_required_variable("HOLD"), F_OK) == 0;
}

/* Creates the file $HELD, which tells the test that a thread is blocked. */
static inline void report_held() {
    int fd = creat(get_required_variable("HELD"), 0600);
    if (fd >= 0)
        close(fd);
}

/* Blocks for as long as the file $HOLD exists. */
static inline void wait_while_held() {
    while (is_hold_requested()) {
        report_held();
        usleep(10'000);
    }
}

#endif
