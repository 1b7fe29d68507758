/* Metadata of a measurement: machine, date, command line and software versions. */
#ifndef THRONG_LOADTEST_REPORT_MACHINE_H
#define THRONG_LOADTEST_REPORT_MACHINE_H

#include <jansson.h>

/* Returns a new JSON object with command, date, cpu, cpus, memory_mib, load_average, system and versions (an object of
 * strings). `argv` starts with the subcommand's name. Call it before measuring, so that load_average reflects only
 * other programs. */
json_t *machine_describe(int argc, char **argv);

/* Adds the `version` of the program or library `name` to the versions in `machine`. */
void machine_add_version(json_t *machine, const char *name, const char *version);

#endif
