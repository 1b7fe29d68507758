/* Fuzzes signed credentials. Unverified decoding must be safe on any body, and verification must accept only what was
 * signed. */
#include "fuzz/fuzz.h"

void fuzz_run_input(struct input input) {
    struct credential credential;
    struct refusal refusal;
    if (credential_verify(input.bytes, input.length, &fuzz_test_keys.authorities, fuzz_alice.key.public, &credential,
                          &refusal))
        CHECK(strcmp(credential.name, "alice") == 0 && credential.sessions == fuzz_alice.credential.sessions &&
              credential.expires_s == fuzz_alice.credential.expires_s && credential.send_to_count == 0);
    else
        fuzz_check_text(refusal.text);

    struct signed_credential packed = {.length = MIN(input.length, sizeof packed.bytes)};
    memcpy(packed.bytes, input.bytes, packed.length);
    if (!credential_decode_unverified(&packed, &credential))
        return;
    fuzz_check_text(credential.name);
    fuzz_check_text(credential.group);
    CHECK(credential.send_to_count <= CREDENTIAL_MAX_SEND_TO);
    if (!credential_check_time(credential.issued_us, credential.expires_s, UINT64_C(1) << 50, &refusal))
        fuzz_check_text(refusal.text);
}

void fuzz_write_seeds(void) {
    seed_append_bytes(fuzz_alice.signed_credential.bytes, fuzz_alice.signed_credential.length);
    seed_finish();
    struct profile largest = fuzz_bob;
    memset(largest.credential.name, 'n', NAME_MAX_LENGTH);
    memset(largest.credential.group, 'g', NAME_MAX_LENGTH);
    largest.credential.send_to_count = CREDENTIAL_MAX_SEND_TO;
    test_keys_sign(&fuzz_test_keys, &largest);
    seed_append_bytes(largest.signed_credential.bytes, largest.signed_credential.length);
    seed_finish();
}
