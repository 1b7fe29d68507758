/* The single-record path: seals `job`, or opens it if `opening`, with the primitives of `kernel`. The caller must wipe
 * the stack afterwards. */
#ifndef THRONG_CRYPTO_SINGLE_H
#define THRONG_CRYPTO_SINGLE_H

#include "crypto/kernel.h"

void single_run_job(const struct kernel *kernel, const struct suite *suite, struct suite_job *job, bool opening);

/* Implements suite_derive_key with `kernel`. The caller must wipe the stack afterwards. */
void single_derive_key(const struct kernel *kernel, const uint8_t *master, const uint8_t *serial, uint8_t *key);

#endif
