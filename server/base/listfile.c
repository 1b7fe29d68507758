#include "server/base/listfile.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "proto/identity/keyfile.h"

enum { LISTFILE_FORMAT = 1 };

static const char end_line[] = "end\n";

struct parser {
    textfile_line_fn *handler;
    void *context;
    bool has_format_line, has_end_line;
};

static bool parse_line(void *opaque, const char *line, struct error *error) {
    static const char format[] = "format ";
    struct parser *parser = opaque;
    if (parser->has_end_line)
        return error_set(error, "this line follows \"end\"; move it above that");
    if (!parser->has_format_line) {
        parser->has_format_line = true;
        if (strncasecmp(line, format, sizeof format - 1) != 0)
            return error_set(error, "the list must start with \"format %d\"; restore it from a backup",
                             LISTFILE_FORMAT);
        return keyfile_check_format(line + sizeof format - 1, LISTFILE_FORMAT, error);
    }
    parser->has_end_line = strcasecmp(line, "end") == 0;
    return parser->has_end_line || parser->handler(parser->context, line, error);
}

static bool parse_lines(const char *path, const char *text, size_t length, struct parser parser, struct error *error) {
    return textfile_parse_lines(path, text, length, parse_line, &parser, error) &&
           (parser.has_end_line ||
            error_set(error, "%s is truncated: its last line is not \"end\"; restore it from a backup", path));
}

bool listfile_read(const char *path, size_t max_bytes, textfile_line_fn *handler, void *context, struct error *error) {
    struct textfile file;
    if (!textfile_read(path, max_bytes, &file, error))
        return false;
    bool is_read =
        parse_lines(path, file.text, file.length, (struct parser){.handler = handler, .context = context}, error);
    textfile_free(&file);
    return is_read;
}

/* Returns the offset of the final "end" line if it is exactly as this module writes it; otherwise SIZE_MAX. */
static size_t find_end_line(const char *text, size_t length) {
    size_t offset = length - (sizeof end_line - 1);
    return length >= sizeof end_line && text[offset - 1] == '\n' && strcmp(text + offset, end_line) == 0 ? offset
                                                                                                         : SIZE_MAX;
}

/* Advances `checkpoint` to the offset `end`, which is SIZE_MAX if unknown. Returns false, changing nothing, unless
 * `text` still starts with the checkpointed content. */
static bool advance_checkpoint(struct listfile_checkpoint *checkpoint, const char *text, size_t end) {
    if (end == SIZE_MAX && checkpoint->length == 0)
        checkpoint->length = SIZE_MAX;
    else if (end == SIZE_MAX || checkpoint->length > end)
        return false;
    if (end == SIZE_MAX)
        return true;
    uint8_t hash[sizeof checkpoint->hash];
    crypto_generichash_state state, prefix_state;
    crypto_generichash_init(&state, NULL, 0, sizeof hash);
    crypto_generichash_update(&state, (const uint8_t *)text, checkpoint->length);
    prefix_state = state;
    crypto_generichash_final(&prefix_state, hash, sizeof hash);
    if (checkpoint->length > 0 && memcmp(hash, checkpoint->hash, sizeof hash) != 0)
        return false;
    crypto_generichash_update(&state, (const uint8_t *)text + checkpoint->length, end - checkpoint->length);
    crypto_generichash_final(&state, checkpoint->hash, sizeof checkpoint->hash);
    checkpoint->length = end;
    return true;
}

bool listfile_read_incremental(const char *path, size_t max_bytes, struct listfile_checkpoint *checkpoint,
                               textfile_line_fn *handler, void *context, struct error *error) {
    struct textfile file;
    if (!textfile_read(path, max_bytes, &file, error))
        return false;
    size_t start_offset = checkpoint->length;
    struct parser parser = {.handler = handler, .context = context, .has_format_line = start_offset > 0};
    bool is_read = advance_checkpoint(checkpoint, file.text, find_end_line(file.text, file.length))
                       ? parse_lines(path, file.text + start_offset, file.length - start_offset, parser, error)
                       : error_set(error, "%s has been edited", path);
    textfile_free(&file);
    return is_read;
}

static void print_header(FILE *out, const char *comment) {
    fprintf(out, "# %s\nformat %d\n", comment, LISTFILE_FORMAT);
}

/* Writes the "end" line to the memory stream `out` and closes it. Returns false if allocation failed. */
static bool close_list_stream(FILE *out, const char *path, struct error *error) {
    fputs(end_line, out);
    bool is_complete = !ferror(out);
    return (fclose(out) == 0 && is_complete) || error_set(error, "cannot write %s: out of memory", path);
}

bool listfile_write(const char *path, const char *comment, void (*print)(FILE *out, const void *context),
                    const void *context, struct error *error) {
    char *text = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&text, &length);
    if (out == NULL)
        return error_set(error, "cannot write %s: out of memory", path);
    print_header(out, comment);
    print(out, context);
    bool written =
        close_list_stream(out, path, error) && textfile_write(path, text, length, 0644, TEXTFILE_REPLACE, error);
    free(text);
    return written;
}

static bool copy_entry(void *out, const char *line, struct error *error) {
    (void)error;
    fprintf(out, "%s\n", line);
    return true;
}

/* Replaces everything after the first `prefix_length` bytes of `file` with `tail`, in place, to avoid copying a long
 * list. */
static void replace_tail(struct textfile *file, size_t prefix_length, const char *tail, size_t length) {
    memcpy(file->text + prefix_length, tail, length + 1);
    file->length = prefix_length + length;
}

bool listfile_append(const char *path, const struct listfile_append_options *options,
                     struct listfile_checkpoint *checkpoint, struct error *error) {
    struct textfile file;
    if (!textfile_read(path, options->max_bytes, &file, error))
        return false;
    char *tail = NULL;
    size_t length = 0, prefix_length = find_end_line(file.text, file.length);
    FILE *out = open_memstream(&tail, &length);
    if (out == NULL) {
        textfile_free(&file);
        return error_set(error, "cannot write %s: out of memory", path);
    }
    bool ok = true;
    if (prefix_length == SIZE_MAX) { /* an editor changed the last line, so rewrite the whole file */
        prefix_length = 0;
        print_header(out, options->comment);
        ok = parse_lines(path, file.text, file.length, (struct parser){.handler = copy_entry, .context = out}, error);
    }
    bool is_at_checkpoint = checkpoint != NULL && checkpoint->length == prefix_length + (size_t)ftell(out);
    options->print(out, options->context);
    ok = close_list_stream(out, path, error) && ok &&
         (prefix_length + length <= options->max_bytes || error_set(error, "%s is full; %s", path, options->full_hint));
    if (ok) {
        replace_tail(&file, prefix_length, tail, length);
        ok = textfile_write(path, file.text, file.length, 0644, TEXTFILE_REPLACE, error);
    }
    if (ok && is_at_checkpoint)
        advance_checkpoint(checkpoint, file.text, find_end_line(file.text, file.length));
    free(tail);
    textfile_free(&file);
    return ok;
}
