#include "server/session/renewal.h"

#include "proto/identity/profile_renewal.h"
#include "server/session/emit.h"

/* The scan is rate-limited by a token bucket: per millisecond, one renewal or LINKS_PER_MS links that need none. */
enum { LINKS_PER_MS = 1024, MAX_BURST_MS = 16 };

static struct renewal_query make_renewal_query(const struct sessions *sessions, struct identity identity) {
    const struct registry *registry = sessions_get_registry(sessions);
    return (struct renewal_query){.name = registry_get_name(registry, identity.name)->hash,
                                  .issued_us = identity.issued_us,
                                  .renewed_us = registry_get_policy(registry, identity.policy)->renewed_us};
}

bool renewal_may_be_pending(const struct sessions *sessions, struct identity identity) {
    const struct renewals *renewals = sessions->context->config->renewals;
    if (renewals == NULL)
        return false;
    struct renewal_query query = make_renewal_query(sessions, identity);
    return renewals_may_replace(renewals, &query);
}

bool renewal_apply(struct sessions *sessions, struct identity *identity) {
    if (!renewal_may_be_pending(sessions, *identity))
        return false;
    const struct config_snapshot *config = sessions->context->config;
    struct registry *registry = sessions_get_registry(sessions);
    const struct policy *policy = registry_get_policy(registry, identity->policy);
    struct renewal_query query = make_renewal_query(sessions, *identity);
    struct credential credential;
    if (config_is_revoked(config, policy->group_text, query.name, query.issued_us) ||
        config_find_renewal(config, &query, &credential) != RENEWAL_FOUND ||
        strcmp(credential.name, registry_get_name(registry, identity->name)->text) != 0 ||
        strcmp(credential.group, policy->group_text) != 0)
        return false;
    memcpy(credential.authority, policy->authority, KEY_BYTES); /* as in config_authorize_credential */
    struct identity renewed;
    if (!registry_acquire_identity(registry, policy_make_renewed_client(policy, &credential), ALLOC_ESSENTIAL, &renewed,
                                   &(struct refusal){0})) {
        identity->expires_s = 0; /* out of memory: fail closed, so that the old rights do not outlive the renewal */
        return false;
    }
    registry_swap_identities(registry, identity, &renewed);
    registry_release_identity(registry, renewed);
    return true;
}

struct profile_destination {
    struct sessions *sessions;
    const struct session_ref *to;
};

/* Sends one fragment of the profile. If it is refused, all fragments are retransmitted at the client's next ping or
 * rekey. */
static bool send_profile_part(void *opaque, Wire__ProfilePart *part) {
    const struct profile_destination *destination = opaque;
    return emit_control(destination->sessions, destination->to, CONTROL(PROFILE, .profile = part), SEND_CLASS_ACK);
}

void renewal_send_profile(struct sessions *sessions, const struct session_ref *ref) {
    if (!link_get_policy(sessions, ref->link)->profile_pending || session_is_gateway_port(ref) || ref->link->asleep)
        return;
    const struct config_snapshot *config = sessions->context->config;
    struct renewal_query query = make_renewal_query(sessions, ref->link->identity);
    struct renewal renewal;
    struct credential credential;
    struct profile addresses = {0};
    query.renewed_us--; /* so that the query matches the renewal that the link already uses */
    if (renewals_find(config->renewals, &query, &renewal, &credential) != RENEWAL_FOUND ||
        !profile_add_relays(&addresses, config->settings.public_addresses, &(struct error){0}))
        return;
    struct profile_renewal profile = {.renewed_us = renewal.renewed_us,
                                      .credential = renewal.packed,
                                      .relay_count = addresses.relay_count,
                                      .authorities = *renewals_get_authorities(config->renewals)};
    memcpy(profile.relay_key, config->relay_keys[0].public, KEY_BYTES);
    memcpy(profile.relays, addresses.relays, sizeof profile.relays);
    profile_renewal_split(&profile, send_profile_part, &(struct profile_destination){sessions, ref});
}

void renewal_scan_start(struct sessions *sessions, struct renewal_scan *scan) {
    scan->needs_rescan = scan->running;
    scan->running |= sessions->context->config->renewals != NULL;
}

void renewal_scan_advance(struct sessions *sessions, struct renewal_scan *scan) {
    if (!scan->running)
        return;
    uint64_t now_ms = context_now_ms(sessions->context);
    uint64_t tokens = MIN(now_ms - scan->last_step_ms, (uint64_t)MAX_BURST_MS) * LINKS_PER_MS;
    scan->last_step_ms = now_ms;
    for (uint64_t used_tokens = 0; used_tokens < tokens; used_tokens++) {
        uint32_t index = table_find_next(&sessions->transport->links, scan->cursor);
        if (index == TABLE_NONE) {
            *scan = (struct renewal_scan){.running = scan->needs_rescan};
            return;
        }
        scan->cursor = index + 1;
        struct link *link = transport_get_link(sessions->transport, index);
        if (!link->confirmed || link->ending || !renewal_apply(sessions, &link->identity))
            continue;
        struct session_ref ref = session_get(sessions, link->session);
        renewal_send_profile(sessions, &ref);
        used_tokens += LINKS_PER_MS;
    }
}
