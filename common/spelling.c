#include "common/spelling.h"

#include <ctype.h>

#include "common/bytes.h"

static bool is_same_letter(char left, char right) {
    return tolower((unsigned char)left) == tolower((unsigned char)right);
}

/* The optimal string alignment algorithm, which needs only the last three rows of its matrix. */
size_t spelling_get_distance(const char *typed, const char *known) {
    size_t rows[3][SPELLING_MAX_LENGTH + 1] = {};
    size_t typed_length = strlen(typed), known_length = strnlen(known, SPELLING_MAX_LENGTH);
    for (size_t j = 0; j <= known_length; j++)
        rows[0][j] = j;
    for (size_t i = 1; i <= typed_length; i++) {
        size_t *row = rows[i % 3];
        const size_t *previous = rows[(i + 2) % 3], *before_previous = rows[(i + 1) % 3];
        row[0] = i;
        for (size_t j = 1; j <= known_length; j++) {
            size_t gap_cost = MIN(previous[j], row[j - 1]) + 1;
            size_t substitution_cost = previous[j - 1] + !is_same_letter(typed[i - 1], known[j - 1]);
            row[j] = MIN(gap_cost, substitution_cost);
            if (i > 1 && j > 1 && is_same_letter(typed[i - 1], known[j - 2]) &&
                is_same_letter(typed[i - 2], known[j - 1]))
                row[j] = MIN(row[j], before_previous[j - 2] + 1);
        }
    }
    return rows[typed_length % 3][known_length];
}
