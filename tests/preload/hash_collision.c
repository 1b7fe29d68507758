/* Makes two names collide: a hash that starts with $ORIGINAL_HASH starts with $REPLACEMENT_HASH instead. Each is 8
 * bytes in hexadecimal. */
#include <dlfcn.h>

#include "common/bytes.h"
#include "tests/preload/hold.h"

static uint64_t read_hash_variable(const char *name) {
    return strtoull(get_required_variable(name), nullptr, 16);
}

int crypto_generichash_final(void *state, unsigned char *hash, size_t size) {
    int status = ((typeof(crypto_generichash_final) *)dlsym(RTLD_NEXT, __func__))(state, hash, size);
    if (load_be64(hash) == read_hash_variable("ORIGINAL_HASH"))
        store_be64(hash, read_hash_variable("REPLACEMENT_HASH"));
    return status;
}
