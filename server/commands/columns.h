/* The optional columns of a --batch table: matching their headings, and parsing the cells that grant rights. */
#ifndef THRONG_SERVER_COMMANDS_COLUMNS_H
#define THRONG_SERVER_COMMANDS_COLUMNS_H

#include "server/commands/csv.h"
#include "server/commands/rights.h"

enum column {
    COLUMN_SEND_TO,
    COLUMN_PUBLISH,
    COLUMN_SUBSCRIBE,
    COLUMN_STORE,
    COLUMN_GROUP,
    COLUMN_PUBKEY,
    COLUMN_COUNT,
    COLUMN_RIGHTS_COUNT = COLUMN_GROUP,
};

enum { COLUMN_ABSENT = CSV_MAX_COLUMNS };

/* Stores each column's index in `indexes`, or COLUMN_ABSENT. Case, spaces and punctuation in `headings` are ignored, as
 * is the column `name_index`. Fails on a duplicate; and with `strict`, on an unused heading that resembles a supported
 * column or names another flag of enroll. */
bool columns_find_indexes(const struct csv_row *headings, size_t name_index, bool strict, size_t indexes[COLUMN_COUNT],
                          struct error *error);

/* Validates the rights cells of `row`, and stores them in *packed as one string that the caller frees; nullptr if all
 * are blank. Rows with the same values give equal strings. With `strict`, a comma or semicolon in a filter fails. */
bool columns_pack_rights(const struct csv_row *row, const size_t indexes[COLUMN_COUNT], bool strict, char **packed,
                         struct error *error);

/* Returns whether `packed`, from columns_pack_rights, has a send-to value. `packed` may be nullptr. */
bool columns_has_send_to(const char *packed);

/* The rights of one row. `flags` may point into `values`. */
struct row_rights {
    struct rights_flags flags;
    char values[COLUMN_RIGHTS_COUNT * CSV_CELL_BYTES + 1];
};

/* Fills `rights` with `defaults`, in which each cell of `packed` that is not blank replaces its flag. `packed` is from
 * columns_pack_rights, and may be nullptr. */
void columns_unpack_rights(const char *packed, const struct rights_flags *defaults, struct row_rights *rights);

#endif
