/* Fetches and parses a relay's /metrics. */
#ifndef THRONG_LOADTEST_LOAD_METRICS_H
#define THRONG_LOADTEST_LOAD_METRICS_H

#include <stddef.h>

#include "common/netaddr.h"

/* Returns the HTTP response from the endpoint at `admin`, which the caller frees, or NULL if it is unreachable. */
char *metrics_fetch(const union netaddr *admin);

/* Returns the sum of the samples of metric `name`, or NAN if there are none or `text` is NULL. */
double metrics_get_value(const char *text, const char *name);

/* Copies the value of `label` on the first sample of metric `name` into `value`; "" if it is absent or `text` is
 * NULL. */
void metrics_get_label(const char *text, const char *name, const char *label, char *value, size_t size);

#endif
