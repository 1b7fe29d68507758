#include "loadtest/report/text.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/cli.h"
#include "common/textfile.h"
#include "common/utf8.h"

enum { SIGNIFICANT_DIGITS = 3, MAX_DECIMALS = 9, REPORT_FILE_MODE = 0644 };
static const double MAX_FIXED_POINT_NUMBER = 1e15;

void *exit_if_null(void *memory) {
    if (memory == NULL)
        exit(cli_report_error("out of memory while writing the report"));
    return memory;
}

char *text_vformat(const char *format, va_list arguments) {
    char *text = NULL;
    int written = vasprintf(&text, format, arguments);
    text = exit_if_null(written < 0 ? NULL : text);
    utf8_sanitize(text);
    return text;
}

char *text_format(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = text_vformat(format, arguments);
    va_end(arguments);
    return text;
}

static int choose_decimal_count(double value) {
    if (value == 0)
        return 0;
    return (int)fmin(fmax(SIGNIFICANT_DIGITS - 1 - floor(log10(fabs(value))), 0), MAX_DECIMALS);
}

/* Writes `value` with thousands separators to `out`, at most 32 bytes. Returns a pointer to the terminating NUL. */
static char *format_with_separators(char *out, double value, int decimals) {
    char digits[32];
    snprintf(digits, sizeof digits, fabs(value) < MAX_FIXED_POINT_NUMBER ? "%.*f" : "%.*e", decimals, fabs(value));
    if (value < 0)
        *out++ = '-';
    size_t integer_length = strspn(digits, "0123456789");
    for (size_t i = 0; i < integer_length; i++) {
        if (i > 0 && (integer_length - i) % 3 == 0)
            *out++ = ',';
        *out++ = digits[i];
    }
    return stpcpy(out, digits + integer_length);
}

const char *text_format_number(double value, char text[TEXT_NUMBER_MAX]) {
    return text_format_estimate(stats_make_exact(value), text);
}

const char *text_format_estimate(struct estimate estimate, char text[TEXT_NUMBER_MAX]) {
    if (!isfinite(estimate.mean)) {
        stpcpy(text, "-");
        return text;
    }
    bool has_margin = isfinite(estimate.margin) && estimate.margin > 0;
    int decimals = !has_margin && estimate.mean == floor(estimate.mean) ? 0 : choose_decimal_count(estimate.mean);
    char *end = format_with_separators(text, estimate.mean, decimals);
    if (has_margin) /* A positive margin is never rounded to zero. */
        format_with_separators(stpcpy(end, " ± "), fmax(estimate.margin, pow(10, -decimals)), decimals);
    return text;
}

void text_write_html_escaped(FILE *out, const char *text) {
    for (; *text != '\0'; text++) {
        if (strchr("<>&\"'", *text) != NULL)
            fprintf(out, "&#%d;", *text);
        else
            fputc(*text, out);
    }
}

void text_buffer_open(struct text_buffer *buffer) {
    buffer->stream = exit_if_null(open_memstream(&buffer->text, &buffer->length));
}

char *text_buffer_finish(struct text_buffer *buffer) {
    bool complete = !ferror(buffer->stream);
    return exit_if_null(fclose(buffer->stream) == 0 && complete ? buffer->text : NULL);
}

bool text_buffer_save(struct text_buffer *buffer, const char *path, struct error *error) {
    char *text = text_buffer_finish(buffer);
    bool saved = textfile_write(path, text, buffer->length, REPORT_FILE_MODE, TEXTFILE_REPLACE, error);
    free(text);
    return saved;
}
