#include "server/identity/presence.h"

void presence_record_change(const struct write_lock *lock, struct identity identity, bool was_online,
                            Wire__Reason reason) {
    struct registry *registry = lock->read.registry;
    const struct name *name = registry_get_name(registry, identity.name);
    struct presence_change *change =
        name_is_online(name) != was_online ? budget_alloc(sizeof *change, ALLOC_ESSENTIAL) : NULL;
    if (change == NULL)
        return;
    *change = (struct presence_change){.group = registry_get_policy(registry, identity.policy)->group,
                                       .name = name->hash,
                                       .online = !was_online,
                                       .reason = (uint8_t)reason};
    memcpy(change->text, name->text, strlen(name->text) + 1);
    STAILQ_INSERT_TAIL(&registry->presence, change, next);
    registry->presence_changed = true;
}

void presence_dequeue_changes(struct registry *registry, struct presence_changes *changes) {
    if (!registry->presence_changed)
        return;
    REGISTRY_WRITE(lock, registry);
    STAILQ_CONCAT(changes, &registry->presence);
    registry->presence_changed = false;
}

void presence_change_free(struct presence_change *change) {
    budget_free(change, sizeof *change);
}
