/* The file of renewed credentials, streamed in constant memory. It is replaced atomically, never modified in place.
 *
 *     "throng renewals 1\n" | length u16 | signed authorities
 *     for each renewal:   name's hash u64 | renewed_us u64 | since_us u64 | length u16 | SignedCredential
 *     26 zero bytes | BLAKE2b-256 of all preceding bytes
 *
 * Renewals are sorted by name hash and then by public key, and each such pair is unique. */
#ifndef THRONG_SERVER_CREDENTIALS_RENEWAL_FILE_H
#define THRONG_SERVER_CREDENTIALS_RENEWAL_FILE_H

#include <sodium.h>
#include <stdio.h>

#include "proto/identity/authorities.h"
#include "server/base/directory.h"

enum { RENEWAL_HEADER_BYTES = 26, RENEWAL_MAX_BYTES = RENEWAL_HEADER_BYTES + CREDENTIAL_MAX_BYTES };

struct renewal {
    uint64_t name, renewed_us;
    uint64_t since_us; /* the name's credentials from this time to issued_us all have this key */
    struct signed_credential packed;
};

/* Decodes the renewal at the start of `bytes`; trailing bytes are allowed. Returns false if it is truncated or too
 * long. */
bool renewal_decode(const uint8_t *bytes, size_t length, struct renewal *renewal);

struct renewal_reader {
    crypto_generichash_state hash;
    struct path path;
    FILE *file;
    uint64_t offset; /* of the next renewal */
    struct signed_authorities authorities;
};

/* Opens the file `path` and reads its header. Call renewal_reader_close even on failure. */
bool renewal_reader_open(struct renewal_reader *reader, const char *path, struct error *error);
void renewal_reader_close(struct renewal_reader *reader);

/* Reads the next renewal, or clears `*has_renewal` at the end. The checksum is verified only at the end, so earlier
 * results are provisional. */
bool renewal_reader_next(struct renewal_reader *reader, struct renewal *renewal, bool *has_renewal,
                         struct error *error);

/* Merges new renewals with the existing file into a temporary file, which replaces it on commit. */
struct renewal_writer {
    crypto_generichash_state hash;
    struct renewal_reader old_reader;
    const char *state_directory;
    const char *directory;             /* the relay's directory */
    uint64_t old_version, new_version; /* for the manifest, of what has been read and written so far */
    int lock_fd;
    FILE *temporary_file;
    bool has_next;
    struct renewal next; /* of the old file */
    struct credential next_credential;
};

/* Locks out other writers, waiting if necessary, and starts the merge. Writes the newer of `authorities` and the file's
 * own list. Call renewal_writer_close even on failure. */
bool renewal_writer_open(struct renewal_writer *writer, const char *directory,
                         const struct signed_authorities *authorities, struct error *error);

/* Releases the lock. Unless renewal_writer_commit succeeded, discards the temporary file. */
void renewal_writer_close(struct renewal_writer *writer);

/* Advances to the client with `name` and `public_key`; calls must be in file order. Sets `*existing` to its renewal in
 * the old file, valid until the next call, or to NULL. */
bool renewal_writer_seek(struct renewal_writer *writer, uint64_t name, const uint8_t public_key[KEY_BYTES],
                         const struct renewal **existing, struct error *error);

/* Adds `renewal`, whose decoded form is `credential`; calls must be in file order. Of two renewals with the same name
 * and key, the later wins. */
bool renewal_writer_add(struct renewal_writer *writer, const struct renewal *renewal,
                        const struct credential *credential, struct error *error);

/* Copies the remaining old renewals, then durably replaces the file and updates the manifest. Fails if the old file is
 * older than the manifest records. */
bool renewal_writer_commit(struct renewal_writer *writer, struct error *error);

#endif
