/* Fuzzes profile parsing. An accepted profile must survive a format and parse round trip unchanged. */
#include "fuzz/fuzz.h"

void fuzz_run_input(struct input input) {
    struct profile profile;
    struct error error;
    if (!profile_parse("profile", (const char *)input.bytes, input.length, &profile, &error)) {
        fuzz_check_text(error.text);
        return;
    }
    char first[PROFILE_TEXT_MAX], second[PROFILE_TEXT_MAX];
    size_t length = profile_format(&profile, first);
    CHECK(profile_parse("profile", first, length, &profile, &error));
    CHECK(profile_format(&profile, second) == length && memcmp(first, second, length) == 0);
}

void fuzz_write_seeds(void) {
    struct profile profile = fuzz_alice;
    char text[PROFILE_TEXT_MAX];
    seed_append_bytes(text, profile_format(&profile, text));
    seed_finish();
    profile.has_key = false;
    while (profile.relay_count < PROFILE_MAX_RELAYS)
        CHECK(profile_add_relay(&profile, "[::1]:7400", &(struct error){0}));
    profile.authorities.count = CREDENTIAL_MAX_AUTHORITIES;
    profile.credential.send_to_count = CREDENTIAL_MAX_SEND_TO;
    test_keys_sign(&fuzz_test_keys, &profile);
    seed_append_bytes(text, profile_format(&profile, text));
    seed_finish();
}
