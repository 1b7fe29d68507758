/* A Bloom filter of name hashes: it may give false positives, and entries cannot be removed. Zero-initialize it. */
#ifndef THRONG_SERVER_IDENTITY_NAME_FILTER_H
#define THRONG_SERVER_IDENTITY_NAME_FILTER_H

#include <stdbool.h>
#include <stdint.h>

enum { NAME_FILTER_WORDS = 64 };

struct name_filter {
    uint64_t words[NAME_FILTER_WORDS];
};

static inline void name_filter_add(struct name_filter *filter, uint64_t name) {
    filter->words[name / 64 % NAME_FILTER_WORDS] |= UINT64_C(1) << name % 64;
}

static inline bool name_filter_may_contain(const struct name_filter *filter, uint64_t name) {
    return filter->words[name / 64 % NAME_FILTER_WORDS] >> name % 64 & 1;
}

#endif
