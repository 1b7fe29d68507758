/* Adapters for other libraries' AES-256-GCM, doing the same work as a suite: one record from a raw key, with its header
 * as associated data and the header's last 12 bytes as the nonce. Not thread-safe. */
#ifndef THRONG_LOADTEST_RESEARCH_CIPHERS_REFERENCE_LIBRARIES_H
#define THRONG_LOADTEST_RESEARCH_CIPHERS_REFERENCE_LIBRARIES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { REFERENCE_LIBRARY_COUNT = 3 };

struct reference_library {
    const char *name;
    const char *library_name;
    const char *package; /* Debian package needed to build it in */
    /* Initialises the library. Returns its version, or NULL if it cannot run on this CPU. The pointer is NULL if it was
     * not built in. */
    const char *(*init)(void);
    /* `record` is a header, `length` bytes of ciphertext and a tag. The caller writes the header before sealing. */
    bool (*seal)(const uint8_t *key, uint8_t *record, const uint8_t *plaintext, size_t length);
    bool (*open)(const uint8_t *key, const uint8_t *record, uint8_t *plaintext, size_t length);
};

extern const struct reference_library reference_libraries[REFERENCE_LIBRARY_COUNT];

#endif
