/* The audit log, events.file: every event as a line of JSON. If the file is renamed, as by logrotate, it is
 * recreated. */
#ifndef THRONG_SERVER_EVENTS_AUDIT_H
#define THRONG_SERVER_EVENTS_AUDIT_H

#include "common/error.h"
#include "server/base/spool.h"

/* Checks that `setting`, the value of events.file, is empty, "-" or a writable path. */
bool audit_check_path(const char *directory, const char *setting, struct error *error);

/* Starts a spool whose records are each a struct event. Returns NULL if allocation or thread creation fails. */
struct spool *audit_start(const char *directory, const char *setting);

#endif
