#include "server/credentials/renewals.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/array.h"
#include "common/bytes.h"
#include "server/credentials/renewal_batch.h"

struct index_entry {
    uint64_t name, renewed_us, offset;
};

struct renewals {
    size_t reference_count;
    int fd;
    struct stat status;
    struct signed_authorities authorities;
    uint64_t digest, latest_us;
    size_t count, capacity;
    struct index_entry *entries; /* sorted by name */
};

static bool add_entry(struct renewals *renewals, struct index_entry entry, struct error *error) {
    if (!ARRAY_RESERVE(renewals->entries, renewals->capacity, renewals->count + 1))
        return error_set(error, "out of memory");
    renewals->entries[renewals->count++] = entry;
    renewals->digest += renewal_get_digest(entry.name, entry.renewed_us);
    renewals->latest_us = MAX(renewals->latest_us, entry.renewed_us);
    return true;
}

static bool read_index(struct renewal_reader *reader, struct renewals *renewals, struct error *error) {
    renewals->fd = fcntl(fileno(reader->file), F_DUPFD_CLOEXEC, 0);
    if (renewals->fd < 0 || fstat(renewals->fd, &renewals->status) != 0)
        return error_set(error, "cannot read %s: %s", reader->path.text, strerror(errno));
    renewals->authorities = reader->authorities;
    for (bool has_renewal = true; has_renewal;) {
        struct renewal renewal;
        uint64_t offset = reader->offset;
        if (!renewal_reader_next(reader, &renewal, &has_renewal, error) ||
            (has_renewal &&
             !add_entry(renewals, (struct index_entry){renewal.name, renewal.renewed_us, offset}, error)))
            return false;
    }
    return true;
}

static bool is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino && a->st_size == b->st_size &&
           a->st_ctim.tv_sec == b->st_ctim.tv_sec && a->st_ctim.tv_nsec == b->st_ctim.tv_nsec;
}

bool renewals_load(const char *directory, struct renewals *loaded, struct renewals **renewals, struct error *error) {
    struct path path = directory_get_state_path(directory, DIRECTORY_RENEWALS);
    struct stat status;
    *renewals = NULL;
    if (!path_exists(path.text))
        return true;
    if (loaded != NULL && stat(path.text, &status) == 0 && is_same_file(&status, &loaded->status)) {
        *renewals = renewals_retain(loaded);
        return true;
    }
    struct renewals *snapshot = malloc(sizeof *snapshot);
    if (snapshot == NULL)
        return error_set(error, "out of memory");
    *snapshot = (struct renewals){.reference_count = 1, .fd = -1};
    struct renewal_reader reader;
    bool is_read = renewal_reader_open(&reader, path.text, error) && read_index(&reader, snapshot, error);
    renewal_reader_close(&reader);
    if (is_read)
        *renewals = snapshot;
    else
        renewals_release(snapshot);
    return is_read;
}

struct renewals *renewals_retain(struct renewals *renewals) {
    if (renewals != NULL)
        renewals->reference_count++;
    return renewals;
}

void renewals_release(struct renewals *renewals) {
    if (renewals == NULL || --renewals->reference_count > 0)
        return;
    if (renewals->fd >= 0)
        close(renewals->fd);
    free(renewals->entries);
    free(renewals);
}

size_t renewals_get_count(const struct renewals *renewals) {
    return renewals != NULL ? renewals->count : 0;
}

const struct signed_authorities *renewals_get_authorities(const struct renewals *renewals) {
    static const struct signed_authorities empty;
    return renewals != NULL ? &renewals->authorities : &empty;
}

/* Returns the index of the first entry whose name hash is at least `name`. */
static size_t find_first_index(const struct renewals *renewals, uint64_t name) {
    size_t low = 0;
    for (size_t high = renewals_get_count(renewals); low < high;) {
        size_t middle = low + (high - low) / 2;
        if (renewals->entries[middle].name < name)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

uint64_t renewals_get_digest(const struct renewals *renewals) {
    return renewals != NULL ? renewals->digest : 0;
}

uint64_t renewals_get_latest_us(const struct renewals *renewals) {
    return renewals != NULL ? renewals->latest_us : 0;
}

bool renewals_contain(const struct renewals *renewals, uint64_t name, uint64_t renewed_us) {
    for (size_t i = find_first_index(renewals, name);
         i < renewals_get_count(renewals) && renewals->entries[i].name == name; i++)
        if (renewals->entries[i].renewed_us == renewed_us)
            return true;
    return false;
}

/* Reads the renewal that `entry` indexes. Returns false if the file was overwritten or cannot be read. */
static bool read_entry(const struct renewals *renewals, const struct index_entry *entry,
                       uint8_t bytes[RENEWAL_MAX_BYTES], struct renewal *renewal) {
    ssize_t bytes_read = pread(renewals->fd, bytes, RENEWAL_MAX_BYTES, (off_t)entry->offset);
    return bytes_read > 0 && renewal_decode(bytes, (size_t)bytes_read, renewal) && renewal->name == entry->name &&
           renewal->renewed_us == entry->renewed_us;
}

size_t renewals_copy(const struct renewals *renewals, uint64_t after_us, size_t *index, uint8_t *bytes,
                     size_t capacity) {
    size_t length = 0;
    for (; *index < renewals_get_count(renewals) && length + RENEWAL_MAX_BYTES <= capacity; ++*index) {
        const struct index_entry *entry = &renewals->entries[*index];
        struct renewal renewal;
        if (entry->renewed_us > after_us && read_entry(renewals, entry, bytes + length, &renewal))
            length += RENEWAL_HEADER_BYTES + renewal.packed.length;
    }
    return length;
}

/* Returns the next entry from `*index` for the name of `query` that was signed after its credential, or NULL. */
static const struct index_entry *find_next_newer(const struct renewals *renewals, const struct renewal_query *query,
                                                 size_t *index) {
    while (*index < renewals_get_count(renewals) && renewals->entries[*index].name == query->name) {
        const struct index_entry *entry = &renewals->entries[(*index)++];
        if (entry->renewed_us > MAX(query->issued_us, query->renewed_us))
            return entry;
    }
    return NULL;
}

bool renewals_may_replace(const struct renewals *renewals, const struct renewal_query *query) {
    return find_next_newer(renewals, query, &(size_t){find_first_index(renewals, query->name)}) != NULL;
}

enum renewal_lookup_result renewals_find(const struct renewals *renewals, const struct renewal_query *query,
                                         struct renewal *renewal, struct credential *credential) {
    size_t index = find_first_index(renewals, query->name);
    for (const struct index_entry *entry; (entry = find_next_newer(renewals, query, &index)) != NULL;) {
        uint8_t bytes[RENEWAL_MAX_BYTES];
        if (!read_entry(renewals, entry, bytes, renewal) ||
            !credential_decode_unverified(&renewal->packed, credential) || credential->renewed_us != entry->renewed_us)
            return RENEWAL_UNREADABLE;
        bool same_key = query->public_key != NULL ? memcmp(query->public_key, credential->public_key, KEY_BYTES) == 0
                                                  : query->issued_us >= renewal->since_us;
        if (same_key && query->issued_us <= credential->issued_us)
            return RENEWAL_FOUND;
    }
    return RENEWAL_NONE;
}
