/* The public keys in the relay's directory: the authorities that it trusts, and its own. */
#ifndef THRONG_SERVER_CONFIG_TRUST_H
#define THRONG_SERVER_CONFIG_TRUST_H

#include "proto/identity/credential.h"

/* Reads the public keys in the file `path` into `list`. Fails if there is none. */
bool trust_read_key_list(const char *path, struct authorities *list, struct error *error);

/* Reads the file "authorities". On success there is at least one key, and the current one is first. */
bool trust_read_authorities(const char *directory, struct authorities *authorities, struct error *error);

/* Atomically replaces the file "authorities". */
bool trust_write_authorities(const char *directory, const struct authorities *authorities, struct error *error);

/* Reads the relay's public key from relay.key, or from relay.pub in a directory that is used only for enrolling. */
bool trust_read_relay_public_key(const char *directory, uint8_t key[KEY_BYTES], struct error *error);

/* Atomically replaces relay.pub. */
bool trust_write_relay_public_key(const char *directory, const uint8_t key[KEY_BYTES], struct error *error);

#endif
