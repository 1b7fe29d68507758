/* JSON Lines output, for the control socket and each command's --json. */
#ifndef THRONG_SERVER_ADMIN_JSON_LINE_H
#define THRONG_SERVER_ADMIN_JSON_LINE_H

#include <jansson.h>

/* Prints `object` and a newline to `out`, and releases `object`. */
static inline void json_line_print(FILE *out, json_t *object) {
    json_dumpf(object, out, JSON_COMPACT);
    fputc('\n', out);
    json_decref(object);
}

#endif
