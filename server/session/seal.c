#include "server/session/seal.h"

void seal_flush(struct sessions *sessions) {
    for (struct suite_state *state = &sessions->suites[SUITE_SCHEME1]; state < &sessions->suites[SUITE_ID_END];
         state++) {
        struct suite_job *first = state->end - BATCH_RECORDS;
        if (state->next > first)
            suite_seal(sessions_get_settings(sessions)->kernel, &state->suite, first, (size_t)(state->next - first));
        state->next = first;
    }
}
