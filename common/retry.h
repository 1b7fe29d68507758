/* A replacement for TEMP_FAILURE_RETRY, because the client also builds on musl, which lacks it. */
#ifndef THRONG_COMMON_RETRY_H
#define THRONG_COMMON_RETRY_H

#include <errno.h>

/* Evaluates the system call `call`, retrying while it fails with EINTR, and yields its result. */
#define RETRY_ON_EINTR(call)                                                                                           \
    __extension__({                                                                                                    \
        __typeof__(call) result_;                                                                                      \
        do                                                                                                             \
            result_ = (call);                                                                                          \
        while (result_ < 0 && errno == EINTR);                                                                         \
        result_;                                                                                                       \
    })

#endif
