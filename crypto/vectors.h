/* Checks test vector files. Used by the unit tests and by `throng-load vectors`. */
#ifndef THRONG_CRYPTO_VECTORS_H
#define THRONG_CRYPTO_VECTORS_H

#include <jansson.h>

#include "crypto/suite.h"

enum vectors_result { VECTORS_PASSED, VECTORS_FAILED, VECTORS_UNKNOWN_ALGORITHM };

/* Reads the JSON file at `path`, of the form {"vectors": [...]}, and returns the non-empty array, which the caller
 * releases with json_decref. Returns NULL and sets `error` on failure. */
json_t *vectors_load(const char *path, struct error *error);

/* Checks `vector`, one element of that array, on `kernel`. A valid vector must match for both encryption and
 * decryption; an invalid one must be rejected and leave no plaintext. A record is checked singly and in a batch that
 * fills the kernel's lanes. Sets `error` for every result except VECTORS_PASSED. */
enum vectors_result vectors_check(const struct kernel *kernel, const json_t *vector, struct error *error);

#endif
