/* A host implementation of board.h for the example meter, with power failure injection. It aborts if a nonce is reused.
 *
 *     unreliable_board PROFILE
 *
 * Each input line is one wake cycle: FAIL_AT CLOCK ERASE READING
 *
 *     FAIL_AT  power fails at this failure point, counted from 1; 0 for never. Retained memory survives
 *     CLOCK    the value of the millisecond clock when the wake begins
 *     ERASE    1 to corrupt retained memory first, and 2 to erase the ticket too
 *
 * It prints "measured READING", "saved" after each write to the journal, and "obeyed COMMAND". The last line is "cut"
 * after a power failure, or "done STATUS SENT RECEIVED X25519S". */
#include <poll.h>
#include <setjmp.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/device/example/board.h"
#include "common/clock.h"
#include "common/netaddr.h"

enum { MAX_SEALS = 1 << 16, BYTES_PER_FAILURE_POINT = 64 };

static uint8_t flash[PAGE_COUNT][PAGE_BYTES];
static jmp_buf power_failure;
static struct {
    unsigned failure_countdown, initial_clock_ms, erase_level, sent_count, received_count, x25519_count;
    uint64_t start_ms;
    char reading[256];
} wake;
static int radio_fd = -1;

/* A failure point: simulates a power failure if the countdown reaches 0. */
static void maybe_fail_power(void) {
    if (wake.failure_countdown == 0)
        return;
    if (--wake.failure_countdown == 0)
        longjmp(power_failure, 1);
}

bool __real_throng_device_seal(const uint8_t *, const uint8_t *, struct throng_device_bytes, uint8_t *, size_t);
bool __wrap_throng_device_seal(const uint8_t *key, const uint8_t *nonce, struct throng_device_bytes associated,
                               uint8_t *text, size_t size) {
    static uint8_t used_nonces[MAX_SEALS][44];
    static size_t count;
    maybe_fail_power();
    memcpy(mempcpy(used_nonces[count], key, 32), nonce, 12);
    for (size_t i = 0; i < count; i++)
        if (memcmp(used_nonces[i], used_nonces[count], sizeof used_nonces[i]) == 0) {
            fputs("a nonce was used twice\n", stderr);
            abort();
        }
    count = (count + 1) % MAX_SEALS;
    bool sealed = __real_throng_device_seal(key, nonce, associated, text, size);
    maybe_fail_power();
    return sealed;
}

bool __real_throng_device_x25519(uint8_t *, const uint8_t *, const uint8_t *);
bool __wrap_throng_device_x25519(uint8_t *result, const uint8_t *secret, const uint8_t *point) {
    maybe_fail_power();
    wake.x25519_count++;
    return __real_throng_device_x25519(result, secret, point);
}

enum throng_device_status __real_throng_device_wake(struct throng_device *, const struct throng_device_config *);
enum throng_device_status __wrap_throng_device_wake(struct throng_device *device,
                                                    const struct throng_device_config *config) {
    randombytes_buf(device, sizeof *device);
    randombytes_buf(config->buffer, config->buffer_size);
    if (wake.erase_level > 0)
        randombytes_buf(config->session, sizeof *config->session);
    maybe_fail_power();
    enum throng_device_status status = __real_throng_device_wake(device, config);
    maybe_fail_power();
    return status;
}

void __real_throng_device_sleep(struct throng_device *);
void __wrap_throng_device_sleep(struct throng_device *device) {
    maybe_fail_power();
    __real_throng_device_sleep(device);
    maybe_fail_power();
}

const uint8_t *board_flash(enum board_page page) {
    return flash[page];
}

void board_flash_write(enum board_page page, const struct throng_device_bytes *parts, size_t count) {
    maybe_fail_power();
    uint8_t *cursor = memset(flash[page], 0xff, PAGE_BYTES);
    if (strcmp(wake.reading, "flash-failure") == 0 && wake.received_count > 0)
        return;
    for (const struct throng_device_bytes *part = parts; part < parts + count; part++) {
        for (size_t i = 0; i < part->size; i++) {
            if (i % BYTES_PER_FAILURE_POINT == 0 || i == 20 || i == part->size - 1)
                maybe_fail_power();
            *cursor++ = part->data[i];
        }
    }
    if (page == PAGE_JOURNAL || page == PAGE_JOURNAL + 1)
        printf("saved\n");
    maybe_fail_power();
}

uint32_t board_milliseconds(void) {
    return wake.initial_clock_ms + (uint32_t)(clock_monotonic_ns() / 1000000 - wake.start_ms);
}

bool board_random(uint8_t *bytes, size_t size) {
    maybe_fail_power();
    randombytes_buf(bytes, size);
    return true;
}

/* The previous socket is closed after the new one is connected, so that the source port changes. */
void board_radio_open(const char *relay) {
    union netaddr address;
    struct error error;
    int previous_fd = radio_fd;
    if (!netaddr_resolve(relay, &address, &error) || (radio_fd = socket(address.any.sa_family, SOCK_DGRAM, 0)) < 0 ||
        connect(radio_fd, &address.any, netaddr_get_size(&address)) != 0)
        abort();
    close(previous_fd);
}

void board_radio_send(const uint8_t *datagram, size_t size) {
    wake.sent_count++;
    send(radio_fd, datagram, size, 0);
    maybe_fail_power();
}

size_t board_radio_receive(uint8_t *datagram, size_t capacity, uint32_t wait_ms) {
    if (poll(&(struct pollfd){.fd = radio_fd, .events = POLLIN}, 1, (int)wait_ms) <= 0)
        return 0;
    ssize_t byte_count = recv(radio_fd, datagram, capacity, 0);
    wake.received_count += byte_count > 0;
    maybe_fail_power();
    return byte_count > 0 ? (size_t)byte_count : 0;
}

size_t board_measure(uint8_t *reading, size_t capacity) {
    size_t size = strnlen(wake.reading, capacity);
    memcpy(reading, wake.reading, size);
    printf("measured %s\n", wake.reading);
    return size;
}

void board_run_command(const uint8_t *command, size_t size) {
    printf("obeyed %.*s\n", (int)size, (const char *)command);
    maybe_fail_power();
}

void board_recover_command(const uint8_t *command, size_t size) {
    printf("recovered %.*s\n", (int)size, (const char *)command);
}

int main(int argc, char **argv) {
    FILE *profile = argc == 2 ? fopen(argv[1], "rb") : NULL;
    memset(flash, 0xff, sizeof flash);
    if (profile == NULL)
        return 2;
    size_t profile_length = fread(flash[PAGE_PROFILE], 1, PAGE_BYTES, profile);
    fclose(profile);
    if (profile_length == 0 || sodium_init() < 0)
        return 2;
    setvbuf(stdout, NULL, _IOLBF, 0);
    /* NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the test writes these numbers */
    while (scanf("%u %u %u %255s", &wake.failure_countdown, &wake.initial_clock_ms, &wake.erase_level, wake.reading) ==
           4) {
        wake.sent_count = wake.received_count = wake.x25519_count = 0;
        wake.start_ms = clock_monotonic_ns() / 1000000;
        if (wake.erase_level > 1)
            memset(flash[PAGE_TICKET], 0xff, PAGE_BYTES);
        if (setjmp(power_failure) != 0) {
            puts("cut");
            continue;
        }
        enum throng_device_status status = meter_wake();
        printf("done %d %u %u %u\n", status, wake.sent_count, wake.received_count, wake.x25519_count);
    }
    return 0;
}
