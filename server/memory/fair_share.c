#include "server/memory/fair_share.h"

#include <sodium.h>
#include <stdatomic.h>

#include "common/bytes.h"
#include "common/prng.h"

enum { MIN_ACCOUNTS = 16, LIGHT_USER_DIVISOR = 4 };

/* The charge of one name or of a whole group. Accounts are stored in a linear-probing hash table that is at most half
 * full. */
struct account {
    struct quota_owner owner;
    uint64_t charged;    /* 0 in a free slot */
    uint32_t name_count; /* group accounts only: names with a nonzero charge */
    bool is_group;
};

static struct account make_name_key(struct quota_owner owner) {
    return (struct account){.owner = owner};
}

static struct account make_group_key(struct quota_owner owner) {
    return (struct account){.owner.group = owner.group, .is_group = true};
}

static uint32_t get_home_slot(const struct fair_share *shares, const struct account *account) {
    uint64_t hash = prng_mix(prng_mix(account->owner.group ^ shares->hash_key) + account->owner.name);
    return (uint32_t)hash & (shares->capacity - 1);
}

/* Returns the slot of the account that matches `key`, or the free slot where it would be inserted. */
static struct account *find_slot(const struct fair_share *shares, struct account key) {
    for (uint32_t index = get_home_slot(shares, &key);; index = (index + 1) & (shares->capacity - 1)) {
        struct account *slot = &shares->accounts[index];
        if (slot->charged == 0 || (slot->owner.name == key.owner.name && slot->owner.group == key.owner.group &&
                                   slot->is_group == key.is_group))
            return slot;
    }
}

/* Returns a copy of the account that matches `key`; its `charged` is 0 if there is none. */
static struct account get_account(const struct fair_share *shares, struct account key) {
    return shares->count > 0 ? *find_slot(shares, key) : key;
}

/* Returns a random hash key, so that clients cannot choose colliding names. Racing threads may each generate their own,
 * which is harmless. */
static uint64_t get_hash_key(void) {
    static _Atomic uint64_t key;
    if (key == 0)
        key = (uint64_t)randombytes_random() << 32 | randombytes_random();
    return key;
}

static bool resize_accounts(struct fair_share *shares, uint32_t capacity) {
    struct fair_share old = *shares;
    struct account *accounts = budget_alloc(capacity * sizeof *accounts, ALLOC_ESSENTIAL);
    if (accounts == NULL)
        return false;
    shares->accounts = memset(accounts, 0, capacity * sizeof *accounts);
    shares->capacity = capacity;
    shares->hash_key = get_hash_key();
    for (uint32_t i = 0; i < old.capacity; i++)
        if (old.accounts[i].charged > 0)
            *find_slot(shares, old.accounts[i]) = old.accounts[i];
    fair_share_destroy(&old);
    return true;
}

void fair_share_destroy(struct fair_share *shares) {
    budget_free(shares->accounts, shares->capacity * sizeof *shares->accounts);
    *shares = (struct fair_share){0};
}

/* Adds `amount` to the account that matches `key`, creating it if necessary, and returns it. The table must have a free
 * slot. */
static struct account *add_to_account(struct fair_share *shares, struct account key, uint64_t amount) {
    struct account *slot = find_slot(shares, key);
    if (slot->charged == 0) {
        *slot = key;
        shares->count++;
        shares->group_count += key.is_group;
    }
    slot->charged += amount;
    return slot;
}

bool fair_share_charge(struct fair_share *shares, struct quota_owner owner, uint64_t amount) {
    if (amount == 0)
        return true;
    if (shares->count + 2 > shares->capacity / 2 &&
        !resize_accounts(shares, MAX(2 * shares->capacity, (uint32_t)MIN_ACCOUNTS)))
        return false;
    bool is_new = add_to_account(shares, make_name_key(owner), amount)->charged == amount;
    add_to_account(shares, make_group_key(owner), amount)->name_count += is_new;
    shares->total += amount;
    return true;
}

/* Subtracts `amount` from `slot`. At 0, deletes the account by backward shifting. */
static void subtract_from_account(struct fair_share *shares, struct account *slot, uint64_t amount) {
    if ((slot->charged -= amount) > 0)
        return;
    shares->count--;
    shares->group_count -= slot->is_group;
    uint32_t mask = shares->capacity - 1, gap = (uint32_t)(slot - shares->accounts);
    for (uint32_t index = (gap + 1) & mask; shares->accounts[index].charged > 0; index = (index + 1) & mask) {
        if (((index - get_home_slot(shares, &shares->accounts[index])) & mask) >= ((index - gap) & mask)) {
            shares->accounts[gap] = shares->accounts[index];
            gap = index;
        }
    }
    shares->accounts[gap] = (struct account){0};
}

void fair_share_refund(struct fair_share *shares, struct quota_owner owner, uint64_t amount) {
    struct account *name = shares->count > 0 ? find_slot(shares, make_name_key(owner)) : NULL;
    if (name == NULL || name->charged == 0)
        return;
    bool is_full_refund = amount >= name->charged;
    amount = MIN(amount, name->charged);
    subtract_from_account(shares, name, amount);
    struct account *group = find_slot(shares, make_group_key(owner));
    group->name_count -= is_full_refund;
    subtract_from_account(shares, group, amount);
    shares->total -= amount;
    if (shares->total == 0)
        fair_share_destroy(shares);
    else if (shares->capacity > 4 * MIN_ACCOUNTS && shares->count < shares->capacity / 16)
        resize_accounts(shares, shares->capacity / 4); /* on failure the table keeps its size */
}

uint64_t fair_share_get_charged(const struct fair_share *shares, struct quota_owner owner) {
    return get_account(shares, make_name_key(owner)).charged;
}

/* A share shrinks with the free capacity and with the number of owners. So successive owners that never release reduce
 * the free capacity slowly, whereas a fixed fraction would reduce it exponentially. */
bool fair_share_may_charge(const struct fair_share *shares, struct quota_owner owner, uint64_t amount,
                           struct resource_usage usage) {
    if (usage.used + amount <= usage.soft_limit)
        return true;
    if (usage.used + amount > usage.hard_limit)
        return false;
    struct account group = get_account(shares, make_group_key(owner));
    if (group.charged == 0)
        return true;
    uint64_t free_capacity = usage.hard_limit - usage.used,
             light_user_limit = free_capacity / shares->group_count / LIGHT_USER_DIVISOR;
    if (free_capacity < (usage.hard_limit - usage.soft_limit) / 4 && group.charged > light_user_limit)
        return false;
    return fair_share_get_charged(shares, owner) <= light_user_limit / group.name_count;
}

bool fair_share_is_heavy_user(const struct fair_share *shares, struct quota_owner owner) {
    struct account group = get_account(shares, make_group_key(owner));
    return group.charged > 0 && group.charged >= shares->total / shares->group_count &&
           fair_share_get_charged(shares, owner) >= group.charged / group.name_count;
}

/* One entry in the FIFO of a fifo_share. */
struct charge {
    struct quota_owner owner;
    uint64_t amount;
};

static struct charge *get_charge(struct block *block, size_t offset) {
    return (struct charge *)(void *)(block->bytes + offset);
}

void fifo_share_trim(struct fifo_share *queue, struct buffer_pool *pool, uint64_t used) {
    while (queue->shares.total > used) {
        struct charge *oldest = get_charge(queue->charges.head, queue->charges.head->start);
        uint64_t expired = MIN(oldest->amount, queue->shares.total - used);
        fair_share_refund(&queue->shares, oldest->owner, expired);
        if ((oldest->amount -= expired) == 0)
            block_queue_consume(&queue->charges, pool, sizeof *oldest);
    }
}

void fifo_share_charge(struct fifo_share *queue, struct buffer_pool *pool, struct quota_owner owner, uint64_t amount) {
    if (amount == 0 || !fair_share_charge(&queue->shares, owner, amount))
        return;
    struct block *tail = queue->charges.tail;
    struct charge *newest = tail != NULL ? get_charge(tail, tail->end - sizeof *newest) : NULL;
    if (newest != NULL && newest->owner.name == owner.name && newest->owner.group == owner.group)
        newest->amount += amount;
    else if ((newest = (void *)block_queue_reserve(&queue->charges, pool, sizeof *newest, ALLOC_ESSENTIAL)) != NULL)
        *newest = (struct charge){owner, amount};
    else
        fair_share_refund(&queue->shares, owner, amount);
}
