/* The revocation list, DIR/revoked: for each listed name, the issue time up to which its credentials are revoked. With
 * a separate state directory, additions go to a second file there, and the list is the union of both. */
#ifndef THRONG_SERVER_CONFIG_REVOCATIONS_H
#define THRONG_SERVER_CONFIG_REVOCATIONS_H

#include "common/prng.h"
#include "proto/wire/name.h"

enum { REVOCATIONS_MAX_BYTES = 64 << 20 };

struct revocation {
    char group[NAME_BYTES], name[NAME_BYTES];
    uint64_t until_us;
};

/* An immutable, reference-counted list. Any thread may read it. */
struct revocations;

/* Reads the list from `directory`. Returns one reference, or NULL with `error` set. */
struct revocations *revocations_read(const char *directory, struct error *error);

/* Releases one reference, and frees the list with the last. Accepts NULL. */
void revocations_release(struct revocations *revocations);

/* Reads the list like revocations_read, but parses only the new entries if the files were only appended to since
 * `previous` was read. `previous` may be NULL. The result includes all of `previous`: entries that were removed from
 * the files are marked unsaved. */
struct revocations *revocations_reload(const char *directory, const struct revocations *previous, struct error *error);

/* Adds a reference to `revocations` and returns it. */
struct revocations *revocations_retain(struct revocations *revocations);

/* Returns whether a credential issued at `issued_us` is revoked. `name` is a name_hash, which can collide across
 * groups; a NULL `group` matches any group. */
bool revocations_cover(const struct revocations *revocations, const char *group, uint64_t name, uint64_t issued_us);

/* Returns the number of revoked names. */
size_t revocations_get_count(const struct revocations *revocations);

/* Returns one revocation's term of the sum that revocations_get_digest returns. `name` is its name_hash. */
static inline uint64_t revocation_get_digest(uint64_t name, uint64_t until_us) {
    return prng_mix(prng_mix(name) + until_us);
}

/* Returns a digest that is equal for lists with the same effect, whatever the order of their lines. */
uint64_t revocations_get_digest(const struct revocations *revocations);

/* Returns the manifest's version of the list: the sum of its times in milliseconds, which each revocation increases. */
uint64_t revocations_get_version(const struct revocations *revocations);

/* Returns an ID that changes whenever the files are parsed from the start. If two lists have the same generation, the
 * later one's history starts with the earlier one's. */
uint64_t revocations_get_generation(const struct revocations *revocations);

/* Returns the length of the history: the revocations that changed the list, oldest first. */
size_t revocations_get_history_length(const struct revocations *revocations);

/* Returns the history entry at `index`. */
struct revocation revocations_get_history_entry(const struct revocations *revocations, size_t index);

/* Returns whether the history entry at `index` came from another node, or was recovered from memory, rather than read
 * from the files. */
bool revocations_is_remote_entry(const struct revocations *revocations, size_t index);

/* Writes an empty list to `directory`. */
bool revocations_create_file(const char *directory, struct error *error);

/* Appends `count` revocations to the file and updates the manifest. The caller must hold the write lock. */
bool revocations_append(const char *directory, const struct revocation *lines, size_t count, struct error *error);

/* Revocations not yet merged into a list. Zero-initialize it. */
struct revocation_batch {
    struct batch_entry *entries;
    char *strings;
    size_t count, capacity, strings_bytes, strings_capacity;
};

/* Adds `revocation`, whose name_hash is `name`. Returns false if allocation fails or `batch` exceeds the file size
 * limit. */
bool revocation_batch_add(struct revocation_batch *batch, const struct revocation *revocation, uint64_t name);

/* Frees the contents of `batch` and leaves it empty. */
void revocation_batch_clear(struct revocation_batch *batch);

/* Returns whether the list has entries that the files lack. */
bool revocations_need_saving(const struct revocations *revocations);

/* Returns a new list with `previous` and the `updates` from other nodes, or NULL if allocation fails. With `may_write`,
 * for which the caller must hold the write lock, it also rereads the files and saves all unsaved entries. `*error` is
 * empty unless something failed. */
struct revocations *revocations_merge_updates(const char *directory, const struct revocations *previous,
                                              struct revocation_batch *updates, bool may_write, struct error *error);

#endif
