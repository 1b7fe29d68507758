#include "crypto/tag_check.h"

void tag_declassify_results(bool *results, size_t count) {
    (void)results;
    (void)count;
}
