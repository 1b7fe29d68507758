/* The clients that a command acts on: its one argument, or the rows of a --batch list. */
#ifndef THRONG_SERVER_COMMANDS_CLIENT_LIST_H
#define THRONG_SERVER_COMMANDS_CLIENT_LIST_H

#include "proto/identity/keyfile.h"
#include "proto/wire/name.h"

struct named_client {
    char name[NAME_BYTES], group[NAME_BYTES];
    uint8_t public_key[KEY_BYTES];
    bool has_key;
    unsigned line; /* of the list; 0 for an argument */
    char *rights;  /* from columns_pack_rights; nullptr if the row sets none */
};

struct client_list {
    struct named_client *items; /* unique, sorted by name and then by group; release them with client_list_free */
    size_t count, capacity;
};

/* The command-line options that select the clients. */
struct client_list_source {
    const char *argument, *batch; /* exactly one of these */
    const char *column;           /* the heading of the list's names, if that is not "name" */
    const char *group;            /* for a row that gives none */
    bool literal;                 /* accept rows and headings that are valid but look unintended */
    bool enrolls;                 /* the names are new, so the credential database cannot detect a wrong row */
    bool requires_send_to;        /* a blank send-to cell is an error, since no flag gives the recipients */
    bool ignores_rights;          /* the command does not use the rights columns */
};

#define OPTION_COLUMN(variable)                                                                                        \
    {"column", "HEADING", "the column of LIST that contains the names (name)", .text = &(variable)}

#define OPTION_LITERAL(variable)                                                                                       \
    {"literal", NULL, "accept rows and headings of LIST that look like mistakes", .flag = &(variable)}

/* Reads the clients that `source` selects into `names`. Prints any error and returns an exit code; unless it is CLI_OK,
 * there is nothing to free. */
int client_list_read(const struct client_list_source *source, struct client_list *names);

/* Frees the items of `names`, and empties it. */
void client_list_free(struct client_list *names);

struct hashed_client {
    uint64_t hash; /* name_hash of `client` */
    const struct named_client *client;
};

/* Returns an entry for each of `names`, in ascending order of hash, or nullptr if allocation fails. The caller frees
 * it. */
struct hashed_client *client_list_sort_by_hash(const struct client_list *names);

/* Prefixes `error` with the list's path and the line of `client`, if it came from a list. Returns false. */
bool client_list_prefix_error(const struct client_list_source *source, const struct named_client *client,
                              struct error *error);

/* Fails if `key` is a low-order X25519 point, such as all zeros, for which no client has the secret key. */
bool check_client_public_key(const uint8_t key[KEY_BYTES], struct error *error);

enum { CLIENT_LIST_TEXT_BYTES = 2 * NAME_BYTES + 32 };

/* Writes "alice in group lab", "12 names in group lab" or "12 names in several groups" to `text`, and returns it. */
const char *client_list_describe(const struct named_client *items, size_t count, char text[CLIENT_LIST_TEXT_BYTES]);

/* Parses `text`, the value of --`option`, as a name. Prints a usage error and returns false if it is invalid. */
bool parse_name_option(const char *option, const char *text, char name[NAME_BYTES]);

#endif
