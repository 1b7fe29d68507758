#include "server/commands/credentials/old_key_clients.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/clock.h"
#include "server/config/trust.h"
#include "server/credentials/last_seen.h"

struct search {
    enum key_type type;
    bool should_print;
    uint64_t current_key_id, now_s;
    struct dbfile credential_db, last_seen_db;
    struct revocations *revocations;
    struct name_summary *clients;
};

static bool check_client(void *opaque, struct credential_db_entry *entry, struct error *error) {
    struct search *search = opaque;
    const struct credential *credential = &entry->credential;
    struct last_seen_row last_seen;
    bool found;
    if (credential->expires_s <= search->now_s || issuing_is_revoked(search->revocations, credential))
        return true;
    if (!last_seen_db_find(&search->last_seen_db, name_hash(credential->group, credential->name), &last_seen, &found,
                           error))
        return false;
    if (found && last_seen.keys.issued_us >= entry->since_us) { /* otherwise it was an earlier client with this name */
        entry->authority_key_id = last_seen.keys.authority_key_id;
        entry->relay_key_id = last_seen.keys.relay_key_id;
    }
    if ((search->type == KEY_AUTHORITY ? entry->authority_key_id : entry->relay_key_id) == search->current_key_id)
        return true;
    name_summary_add(search->clients, credential->name);
    if (search->should_print)
        printf("%s %s\n", credential->group, credential->name);
    return true;
}

/* Checks a client that has connected but is not in the credential database, such as one enrolled on another machine. */
static bool check_unregistered_client(void *context, const struct last_seen_row *last_seen, struct error *error) {
    struct search *search = context;
    struct credential_db_entry entry;
    bool is_registered;
    if (!credential_db_find_by_hash(&search->credential_db, last_seen->name, &entry, &is_registered, error))
        return false;
    if (is_registered)
        return true;
    entry = (struct credential_db_entry){};
    struct credential *credential = &entry.credential;
    bool has_credential = credential_decode_unverified(&last_seen->packed, credential);
    if (!has_credential &&
        !credential_db_find_removed(&search->credential_db, last_seen->name, credential, &has_credential, error))
        return false;
    if (has_credential)
        return check_client(search, &entry, error);

    /* Its name and expiry are unknown, so it is listed by its hash and assumed to be valid. */
    const struct session_key_ids *keys = &last_seen->keys;
    if (keys->issued_us == 0 ||
        (search->type == KEY_AUTHORITY ? keys->authority_key_id : keys->relay_key_id) == search->current_key_id ||
        revocations_cover(search->revocations, nullptr, last_seen->name, keys->issued_us))
        return true;
    char label[NAME_BYTES];
    snprintf(label, sizeof label, "unregistered #%016" PRIx64, last_seen->name);
    name_summary_add(search->clients, label);
    if (search->should_print)
        puts(label);
    return true;
}

bool old_key_clients_find(const char *directory, enum key_type type, bool should_print, struct name_summary *clients,
                          struct error *error) {
    struct authorities current_keys;
    if (!(type == KEY_AUTHORITY ? trust_read_authorities(directory, &current_keys, error)
                                : trust_read_relay_public_key(directory, current_keys.keys[0], error)))
        return false;
    struct search search = {.type = type,
                            .should_print = should_print,
                            .current_key_id = key_get_id(current_keys.keys[0]),
                            .now_s = clock_wall_us() / 1000000,
                            .clients = clients};
    bool ok = issuing_read_revocations(directory, &search.revocations, error) &&
              credential_db_open(&search.credential_db, directory, DBFILE_READ, error) &&
              last_seen_db_open(&search.last_seen_db, directory, DBFILE_READ, error) &&
              credential_db_for_each(&search.credential_db, &(struct credential_db_query){.expires_by_s = UINT32_MAX},
                                     check_client, &search, error) &&
              last_seen_db_for_each(&search.last_seen_db, check_unregistered_client, &search, error);
    dbfile_close(&search.last_seen_db);
    dbfile_close(&search.credential_db);
    revocations_release(search.revocations);
    return ok;
}
