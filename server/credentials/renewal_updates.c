#include "server/credentials/renewal_updates.h"

#include <stdlib.h>
#include <string.h>

#include "server/credentials/credential_db.h"

/* How long the credential database's commit waits for readers, such as the export to the credential directory. */
enum { READER_TIMEOUT_MS = 1000 };

struct index_entry {
    uint64_t name, issued_us, renewed_us;
    uint8_t public_key[KEY_BYTES];
    size_t offset;
};

bool renewal_updates_add(struct renewal_updates *updates, const struct renewals *loaded, const uint8_t *bytes,
                         size_t length) {
    if (updates->length + length > RENEWAL_UPDATES_MAX_BYTES)
        return false;
    struct renewal renewal;
    for (size_t size; renewal_decode(bytes, length, &renewal); bytes += size, length -= size) {
        size = RENEWAL_HEADER_BYTES + renewal.packed.length;
        if (renewals_contain(loaded, renewal.name, renewal.renewed_us))
            continue;
        if (updates->bytes == NULL && (updates->bytes = malloc(RENEWAL_UPDATES_MAX_BYTES)) == NULL)
            return false;
        memcpy(updates->bytes + updates->length, bytes, size);
        updates->length += size;
        updates->count++;
    }
    return true;
}

void renewal_updates_clear(struct renewal_updates *updates) {
    free(updates->bytes);
    *updates = (struct renewal_updates){0};
}

static bool decode_at_offset(const struct renewal_updates *updates, size_t offset, struct renewal *renewal,
                             struct credential *credential) {
    return renewal_decode(updates->bytes + offset, updates->length - offset, renewal) &&
           credential_decode_unverified(&renewal->packed, credential);
}

static int compare_u64(uint64_t a, uint64_t b) {
    return (a > b) - (a < b);
}

static int compare_by_client(const struct index_entry *a, const struct index_entry *b) {
    return a->name != b->name ? compare_u64(a->name, b->name) : memcmp(a->public_key, b->public_key, KEY_BYTES);
}

static int compare_by_client_latest_first(const void *left, const void *right) {
    const struct index_entry *a = left, *b = right;
    int order = compare_by_client(a, b);
    order = order != 0 ? order : compare_u64(b->issued_us, a->issued_us);
    return order != 0 ? order : compare_u64(b->renewed_us, a->renewed_us);
}

/* Fills `entries` in file order, with only the latest renewal of each client. Returns their count. */
static size_t build_sorted_index(const struct renewal_updates *updates, struct index_entry *entries) {
    size_t count = 0, unique_count = 0;
    struct renewal renewal;
    struct credential credential;
    for (size_t offset = 0; offset < updates->length && decode_at_offset(updates, offset, &renewal, &credential);
         offset += RENEWAL_HEADER_BYTES + renewal.packed.length) {
        entries[count] =
            (struct index_entry){renewal.name, credential.issued_us, credential.renewed_us, .offset = offset};
        memcpy(entries[count++].public_key, credential.public_key, KEY_BYTES);
    }
    qsort(entries, count, sizeof *entries, compare_by_client_latest_first);
    for (size_t i = 0; i < count; i++)
        if (unique_count == 0 || compare_by_client(&entries[unique_count - 1], &entries[i]) != 0)
            entries[unique_count++] = entries[i];
    return unique_count;
}

static bool save_to_renewals_file(const struct renewal_updates *updates, const struct index_entry *entries,
                                  size_t count, const char *directory, struct error *error) {
    struct renewal_writer writer;
    struct renewal renewal;
    struct credential credential;
    bool ok = renewal_writer_open(&writer, directory, &updates->authorities, error);
    for (size_t i = 0; ok && i < count && decode_at_offset(updates, entries[i].offset, &renewal, &credential); i++)
        ok = renewal_writer_add(&writer, &renewal, &credential, error);
    ok = ok && renewal_writer_commit(&writer, error);
    renewal_writer_close(&writer);
    return ok;
}

/* Errors are ignored: a missed entry only shows an earlier expiry until its next renewal. */
static void save_to_credential_db(const struct renewal_updates *updates, const struct index_entry *entries,
                                  size_t count, const char *directory, const struct authorities *trusted,
                                  const atomic_bool *stop) {
    if (!path_exists(directory_get_state_path(directory, DIRECTORY_CREDENTIAL_DB).text))
        return;
    struct dbfile db;
    struct error ignored_error;
    bool ok = credential_db_open(&db, directory, DBFILE_UPDATE_NOWAIT, &ignored_error);
    for (size_t i = 0; ok && i < count && !*stop; i++) {
        struct renewal renewal;
        renewal_decode(updates->bytes + entries[i].offset, updates->length - entries[i].offset, &renewal);
        struct credential_db_entry entry = {.packed = renewal.packed, .since_us = renewal.since_us};
        if (credential_verify(entry.packed.bytes, entry.packed.length, trusted, entries[i].public_key,
                              &entry.credential, &(struct refusal){0}))
            ok = credential_db_import(&db, &entry, &(bool){false}, &ignored_error);
    }
    if (ok) {
        sqlite3_busy_timeout(db.handle, READER_TIMEOUT_MS);
        credential_db_commit(&db, &ignored_error);
    }
    dbfile_close(&db);
}

bool renewal_updates_save(const struct renewal_updates *updates, const char *directory,
                          const struct authorities *trusted, const atomic_bool *stop, struct error *error) {
    struct index_entry *entries = calloc(updates->count + 1, sizeof *entries);
    if (entries == NULL)
        return error_set(error, "out of memory");
    size_t count = build_sorted_index(updates, entries);
    bool saved = save_to_renewals_file(updates, entries, count, directory, error);
    if (saved)
        save_to_credential_db(updates, entries, count, directory, trusted, stop);
    free(entries);
    return saved;
}
