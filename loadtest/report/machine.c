#include "loadtest/report/machine.h"

#include <errno.h>
#include <math.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <uv.h>

#include "loadtest/report/text.h"

/* Returns a JSON string copy of `text`, and frees `text`. */
static json_t *move_to_json_string(char *text) {
    json_t *string = json_string(text);
    free(text);
    return string;
}

/* Writes a space and `argument`, shell-quoted if necessary. */
static void write_shell_argument(FILE *out, const char *argument) {
    static const char safe_characters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/";
    const char *quote = *argument != '\0' && argument[strspn(argument, safe_characters)] == '\0' ? "" : "'";
    fprintf(out, " %s", quote);
    for (; *argument != '\0'; argument++)
        fprintf(out, *argument == '\'' ? "'\\%c'" : "%c", *argument);
    fputs(quote, out);
}

static json_t *format_command_line(int argc, char **argv) {
    struct text_buffer buffer;
    text_buffer_open(&buffer);
    for (int i = 0; i < argc; i++)
        write_shell_argument(buffer.stream, argv[i]);
    char *arguments = text_buffer_finish(&buffer);
    json_t *command = move_to_json_string(text_format("%s%s", program_invocation_short_name, arguments));
    free(arguments);
    return command;
}

static json_t *get_cpu_model(void) {
    uv_cpu_info_t *cpus;
    int count;
    if (uv_cpu_info(&cpus, &count) != 0)
        return json_null();
    json_t *model = count > 0 ? move_to_json_string(text_format("%s", cpus[0].model)) : json_null();
    uv_free_cpu_info(cpus, count);
    return model;
}

static json_t *get_system_name(void) {
    uv_utsname_t name;
    if (uv_os_uname(&name) != 0)
        return json_null();
    return move_to_json_string(text_format("%s %s, %s", name.sysname, name.release, name.machine));
}

json_t *machine_describe(int argc, char **argv) {
    char date[32];
    time_t now = time(NULL);
    strftime(date, sizeof date, "%FT%TZ", gmtime_r(&now, &(struct tm){0}));
    double load[3];
    uv_loadavg(load);
    return exit_if_null(json_pack("{so ss so sI sI sf so s{ss ss ss ss}}", "command", format_command_line(argc, argv),
                                  "date", date, "cpu", get_cpu_model(), "cpus", (json_int_t)uv_available_parallelism(),
                                  "memory_mib", (json_int_t)(uv_get_total_memory() >> 20), "load_average",
                                  round(load[0] * 100) / 100, "system", get_system_name(), "versions", "throng",
                                  THRONG_BUILD_VERSION, "compiler", __VERSION__, "libsodium", sodium_version_string(),
                                  "libuv", uv_version_string()));
}

void machine_add_version(json_t *machine, const char *name, const char *version) {
    json_object_set_new(json_object_get(machine, "versions"), name, move_to_json_string(text_format("%s", version)));
}
