#include "server/config/revocations.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "common/array.h"
#include "common/bytes.h"
#include "common/units.h"
#include "proto/identity/credential.h"
#include "server/base/directory.h"
#include "server/base/listfile.h"
#include "server/base/manifest.h"

static const char header_comment[] =
    "GROUP NAME TIME: credentials issued up to TIME, in microseconds since 1970, are void.";

struct entry {
    uint64_t name, until_us;
    size_t string_offset; /* of the group string, which the name follows */
};

struct batch_entry { /* wrapper that keeps struct entry out of the header */
    struct entry entry;
};

struct history_entry {
    uint64_t until_us;
    uint32_t string_offset;
    bool is_remote;
};

enum { FILE_IN_DIRECTORY, FILE_IN_STATE_DIRECTORY, FILE_COUNT };

struct revocations {
    atomic_uint reference_count;
    struct entry *entries; /* sorted by name hash; one per group and name */
    struct history_entry *history;
    char *strings;
    size_t count, history_length, strings_bytes;
    uint64_t digest, generation;
    size_t saved_length; /* history entries before this index are in the files */
    bool needs_saving;
    struct listfile_checkpoint checkpoints[FILE_COUNT];
};

static bool parse_line(const char *text, struct revocation *line, struct error *error) {
    const char *first_space = strchr(text, ' '),
               *second_space = first_space != NULL ? strchr(first_space + 1, ' ') : NULL;
    if (second_space == NULL)
        return error_set(error, "expected GROUP NAME TIME; if the file is truncated, restore it from a backup");
    return name_parse(text, (size_t)(first_space - text), line->group, error) &&
           name_parse(first_space + 1, (size_t)(second_space - first_space - 1), line->name, error) &&
           units_parse(UNIT_COUNT, second_space + 1, 0, INT64_MAX, &line->until_us, error);
}

static bool reserve_batch_entry(struct revocation_batch *batch) {
    return ARRAY_RESERVE(batch->entries, batch->capacity, batch->count + 1) &&
           ARRAY_RESERVE(batch->strings, batch->strings_capacity, batch->strings_bytes + 2 * (size_t)NAME_BYTES);
}

bool revocation_batch_add(struct revocation_batch *batch, const struct revocation *revocation, uint64_t name) {
    if (batch->strings_bytes > FILE_COUNT * (size_t)REVOCATIONS_MAX_BYTES || !reserve_batch_entry(batch))
        return false;
    batch->entries[batch->count++] = (struct batch_entry){{name, revocation->until_us, batch->strings_bytes}};
    char *end = stpcpy(stpcpy(batch->strings + batch->strings_bytes, revocation->group) + 1, revocation->name) + 1;
    batch->strings_bytes = (size_t)(end - batch->strings);
    return true;
}

void revocation_batch_clear(struct revocation_batch *batch) {
    free(batch->entries);
    free(batch->strings);
    *batch = (struct revocation_batch){0};
}

static int compare_by_name(const void *left, const void *right) {
    const struct entry *a = left, *b = right;
    return (a->name > b->name) - (a->name < b->name);
}

static int compare_by_name_then_latest(const void *left, const void *right) {
    const struct entry *a = left, *b = right;
    return a->name != b->name ? compare_by_name(a, b) : (a->until_us < b->until_us) - (a->until_us > b->until_us);
}

static uint64_t get_entry_digest(struct entry entry) {
    return revocation_get_digest(entry.name, entry.until_us);
}

static void add_history(struct revocations *list, uint64_t until_us, const char *group, bool is_remote) {
    list->history[list->history_length++] = (struct history_entry){until_us, (uint32_t)list->strings_bytes, is_remote};
    list->needs_saving |= is_remote;
    char *name = stpcpy(list->strings + list->strings_bytes, group) + 1;
    list->strings_bytes = (size_t)(stpcpy(name, group + strlen(group) + 1) + 1 - list->strings);
}

/* Allocates a copy of `previous` without its entries, with capacity to merge `batch`. Returns NULL on failure. */
static struct revocations *alloc_merged_list(const struct revocations *previous, const struct revocation_batch *batch) {
    struct revocations *list = calloc(1, sizeof *list);
    if (list == NULL)
        return NULL;
    list->reference_count = 1;
    list->entries = calloc(previous->count + batch->count + 1, sizeof *list->entries);
    list->history = calloc(previous->history_length + batch->count + 1, sizeof *list->history);
    list->strings = previous->strings_bytes + batch->strings_bytes < UINT32_MAX
                        ? malloc(previous->strings_bytes + batch->strings_bytes + 1)
                        : NULL;
    if (list->entries == NULL || list->history == NULL || list->strings == NULL) {
        revocations_release(list);
        return NULL; /* NOLINT(clang-analyzer-unix.Malloc): it cannot follow the atomic count */
    }
    if (previous->history_length > 0) {
        memcpy(list->history, previous->history, previous->history_length * sizeof *list->history);
        memcpy(list->strings, previous->strings, previous->strings_bytes);
    }
    list->history_length = previous->history_length;
    list->strings_bytes = previous->strings_bytes;
    list->digest = previous->digest;
    list->generation = previous->generation;
    list->saved_length = previous->saved_length;
    list->needs_saving = previous->needs_saving;
    memcpy(list->checkpoints, previous->checkpoints, sizeof list->checkpoints);
    return list;
}

/* Returns the entry of `group` among the entries for `name` that end just before index `end`, or NULL. A NULL `group`
 * matches any. */
static struct entry *find_entry_before(const struct revocations *list, size_t end, const char *group, uint64_t name) {
    while (end-- > 0 && list->entries[end].name == name)
        if (group == NULL || strcmp(list->strings + list->entries[end].string_offset, group) == 0)
            return &list->entries[end];
    return NULL;
}

/* Returns a new list with `previous` and `batch`, which it sorts, or NULL if allocation fails. */
static struct revocations *merge_batch(const struct revocations *previous, struct revocation_batch *batch,
                                       bool is_remote) {
    struct revocations *list = alloc_merged_list(previous, batch);
    if (list == NULL)
        return NULL;
    if (batch->count > 0)
        qsort(batch->entries, batch->count, sizeof *batch->entries, compare_by_name_then_latest);
    size_t next = 0;
    for (size_t i = 0; i < batch->count; i++) {
        struct entry added = batch->entries[i].entry;
        while (next < previous->count && previous->entries[next].name <= added.name)
            list->entries[list->count++] = previous->entries[next++];
        const char *group = batch->strings + added.string_offset;
        struct entry *existing = find_entry_before(list, list->count, group, added.name);
        if (existing != NULL && existing->until_us >= added.until_us)
            continue;
        if (existing != NULL)
            list->digest -= get_entry_digest(*existing);
        added.string_offset = list->strings_bytes;
        *(existing != NULL ? existing : &list->entries[list->count++]) = added;
        list->digest += get_entry_digest(added);
        add_history(list, added.until_us, group, is_remote);
    }
    while (next < previous->count)
        list->entries[list->count++] = previous->entries[next++];
    return list;
}

static bool add_line_to_batch(void *batch, const char *text, struct error *error) {
    struct revocation line;
    return parse_line(text, &line, error) &&
           (revocation_batch_add(batch, &line, name_hash(line.group, line.name)) || error_set(error, "out of memory"));
}

static unsigned get_append_file(const char *directory) {
    return directory_get_state_directory(directory) != directory ? FILE_IN_STATE_DIRECTORY : FILE_IN_DIRECTORY;
}

/* Returns `previous` plus the entries appended to the files since it was read. Fails if their earlier content
 * changed. */
static struct revocations *read_incremental(const char *directory, const struct revocations *previous,
                                            struct error *error) {
    struct revocation_batch batch = {0};
    struct listfile_checkpoint checkpoints[FILE_COUNT] = {previous->checkpoints[FILE_IN_DIRECTORY],
                                                          previous->checkpoints[FILE_IN_STATE_DIRECTORY]};
    struct path state_path = directory_get_state_path(directory, DIRECTORY_REVOKED);
    bool is_read =
        listfile_read_incremental(directory_join_path(directory, DIRECTORY_REVOKED).text, REVOCATIONS_MAX_BYTES,
                                  &checkpoints[FILE_IN_DIRECTORY], add_line_to_batch, &batch, error);
    if (is_read && get_append_file(directory) == FILE_IN_STATE_DIRECTORY &&
        (checkpoints[FILE_IN_STATE_DIRECTORY].length > 0 || path_exists(state_path.text)))
        is_read = listfile_read_incremental(state_path.text, REVOCATIONS_MAX_BYTES,
                                            &checkpoints[FILE_IN_STATE_DIRECTORY], add_line_to_batch, &batch, error);
    struct revocations *list = is_read ? merge_batch(previous, &batch, false) : NULL;
    if (list != NULL)
        memcpy(list->checkpoints, checkpoints, sizeof checkpoints);
    else if (is_read)
        error_format(error, "out of memory");
    revocation_batch_clear(&batch);
    return list;
}

struct revocations *revocations_read(const char *directory, struct error *error) {
    static _Atomic uint64_t last_generation;
    struct path path = directory_join_path(directory, DIRECTORY_REVOKED);
    if (!path_exists(path.text)) {
        error_format(error,
                     "%s is missing, so revoked clients would be admitted; put the latest copy back, or use throngd "
                     "restore with a backup; to accept the loss, run: throngd accept-loss revoked --dir %s",
                     path.text, directory);
        return nullptr;
    }
    return read_incremental(directory, &(struct revocations){.generation = ++last_generation}, error);
}

/* Returns `list` plus each revocation of `previous` that it lacks, or nullptr if allocation fails. Releases `list`. */
static struct revocations *add_lost_revocations(struct revocations *list, const struct revocations *previous,
                                                struct error *error) {
    struct revocation_batch lost = {};
    bool is_complete = true;
    for (size_t i = 0; is_complete && i < previous->history_length; i++) {
        struct revocation line = revocations_get_history_entry(previous, i);
        uint64_t name = name_hash(line.group, line.name);
        is_complete =
            revocations_cover(list, line.group, name, line.until_us) || revocation_batch_add(&lost, &line, name);
    }
    struct revocations *merged = is_complete ? merge_batch(list, &lost, true) : nullptr;
    if (merged == nullptr)
        error_format(error, "out of memory");
    revocation_batch_clear(&lost);
    revocations_release(list);
    return merged;
}

struct revocations *revocations_reload(const char *directory, const struct revocations *previous, struct error *error) {
    struct revocations *list = previous != NULL ? read_incremental(directory, previous, error) : NULL;
    if (list != nullptr)
        return list;
    list = revocations_read(directory, error);
    return list != nullptr && previous != nullptr ? add_lost_revocations(list, previous, error) : list;
}

struct revocations *revocations_retain(struct revocations *revocations) {
    revocations->reference_count++;
    return revocations;
}

void revocations_release(struct revocations *revocations) {
    if (revocations == NULL || --revocations->reference_count > 0)
        return;
    free(revocations->entries);
    free(revocations->history);
    free(revocations->strings);
    free(revocations);
}

bool revocations_cover(const struct revocations *revocations, const char *group, uint64_t name, uint64_t issued_us) {
    if (revocations == NULL || revocations->count == 0)
        return false;
    const struct entry *entry = bsearch(&(struct entry){.name = name}, revocations->entries, revocations->count,
                                        sizeof *entry, compare_by_name);
    if (entry == NULL)
        return false;
    size_t end = (size_t)(entry - revocations->entries);
    while (end < revocations->count && revocations->entries[end].name == name)
        end++;
    entry = find_entry_before(revocations, end, group, name);
    return entry != NULL && issued_us <= entry->until_us;
}

size_t revocations_get_count(const struct revocations *revocations) {
    return revocations->count;
}

uint64_t revocations_get_digest(const struct revocations *revocations) {
    return revocations->digest;
}

uint64_t revocations_get_version(const struct revocations *revocations) {
    uint64_t version = 0;
    for (size_t i = 0; i < revocations->count; i++)
        version = MIN(version + revocations->entries[i].until_us / 1000 + 1, (uint64_t)INT64_MAX);
    return version;
}

uint64_t revocations_get_generation(const struct revocations *revocations) {
    return revocations->generation;
}

size_t revocations_get_history_length(const struct revocations *revocations) {
    return revocations->history_length;
}

struct revocation revocations_get_history_entry(const struct revocations *revocations, size_t index) {
    const char *group = revocations->strings + revocations->history[index].string_offset,
               *name = group + strlen(group) + 1;
    struct revocation revocation = {.until_us = revocations->history[index].until_us};
    memcpy(revocation.group, group, (size_t)(name - group));
    memcpy(revocation.name, name, strlen(name) + 1);
    return revocation;
}

bool revocations_is_remote_entry(const struct revocations *revocations, size_t index) {
    return revocations->history[index].is_remote;
}

static void print_line(FILE *out, const struct revocation *line) {
    char time[CREDENTIAL_TIME_BYTES];
    fprintf(out, "%s %s %" PRIu64 " # %s\n", line->group, line->name, line->until_us,
            credential_format_time(line->until_us / 1000000, time));
}

static void print_nothing(FILE *out, const void *context) {
    (void)out, (void)context;
}

bool revocations_create_file(const char *directory, struct error *error) {
    return listfile_write(directory_join_path(directory, DIRECTORY_REVOKED).text, header_comment, print_nothing, NULL,
                          error);
}

static bool append_to_file(const char *directory, struct listfile_checkpoint *checkpoint,
                           void (*print)(FILE *out, const void *context), const void *context, struct error *error) {
    struct path path = directory_get_state_path(directory, DIRECTORY_REVOKED);
    const struct listfile_append_options options = {
        header_comment, print, context, REVOCATIONS_MAX_BYTES,
        "stop the relay, remove the lines of names that have expired since, run throngd accept-loss revoked, and run "
        "throngd clients --forget on those names"};
    return (get_append_file(directory) == FILE_IN_DIRECTORY || path_exists(path.text) ||
            listfile_write(path.text, header_comment, print_nothing, NULL, error)) &&
           listfile_append(path.text, &options, checkpoint, error);
}

struct revocation_span {
    const struct revocation *first;
    size_t count;
};

static void print_lines(FILE *out, const void *context) {
    const struct revocation_span *lines = context;
    for (size_t i = 0; i < lines->count; i++)
        print_line(out, &lines->first[i]);
}

bool revocations_append(const char *directory, const struct revocation *lines, size_t count, struct error *error) {
    struct manifest manifest; /* read before the append, since a reloading relay records the new file at once */
    manifest_read(directory, &manifest, &(struct error){});
    struct revocations *old_list = revocations_read(directory, error);
    bool is_saved = old_list != nullptr &&
                    append_to_file(directory, nullptr, print_lines, &(struct revocation_span){lines, count}, error);
    struct revocations *new_list = is_saved ? revocations_reload(directory, old_list, error) : nullptr;
    if (new_list != nullptr) {
        /* If the file was stale, the entry stays ahead by `lost_amount`, so that the append does not hide the loss. */
        uint64_t recorded_version = manifest.entries[MANIFEST_REVOKED].version;
        uint64_t lost_amount = recorded_version - MIN(recorded_version, revocations_get_version(old_list));
        manifest_raise_version(directory, MANIFEST_REVOKED, revocations_get_version(new_list) + lost_amount);
    }
    revocations_release(new_list);
    revocations_release(old_list);
    return is_saved;
}

bool revocations_need_saving(const struct revocations *revocations) {
    return revocations->needs_saving;
}

static void print_unsaved(FILE *out, const void *context) {
    const struct revocations *list = context;
    for (size_t i = list->saved_length; i < list->history_length; i++)
        if (list->history[i].is_remote) {
            struct revocation line = revocations_get_history_entry(list, i);
            print_line(out, &line);
        }
}

struct revocations *revocations_merge_updates(const char *directory, const struct revocations *previous,
                                              struct revocation_batch *updates, bool may_write, struct error *error) {
    struct revocations *reloaded = may_write ? revocations_reload(directory, previous, error) : NULL;
    struct revocations *list = merge_batch(reloaded != NULL ? reloaded : previous, updates, true);
    bool saved = list != NULL && reloaded != NULL &&
                 (!list->needs_saving || append_to_file(directory, &list->checkpoints[get_append_file(directory)],
                                                        print_unsaved, list, error));
    revocations_release(reloaded);
    if (saved) {
        list->saved_length = list->history_length;
        list->needs_saving = false;
        manifest_raise_version(directory, MANIFEST_REVOKED, revocations_get_version(list));
    }
    if (list == NULL) /* NOLINT(clang-analyzer-unix.Malloc): it cannot follow the atomic count */
        error_format(error, "out of memory");
    else if (saved || !may_write)
        error->text[0] = '\0';
    return list;
}
