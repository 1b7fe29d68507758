/* Includes cmocka with its prerequisite headers, and a seeded generator for property tests. */
#ifndef THRONG_COMMON_TESTING_H
#define THRONG_COMMON_TESTING_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "common/prng.h"

#define assert_contains(text, substring)                                                                               \
    do {                                                                                                               \
        if (strstr(text, substring) == NULL)                                                                           \
            fail_msg("\"%s\" does not contain \"%s\"", text, substring);                                               \
    } while (0)

#endif
