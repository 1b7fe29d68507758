/* Tests sending datagrams with a mock sendmmsg that rejects UDP segmentation offload (GSO) on one route. */
#include <errno.h>
#include <unistd.h>

#include "common/testing.h"
#include "server/transport/transport.h"

enum { NO_GSO_PORT = 1, GSO_PORT = 2, BURST = 3, DATAGRAM_BYTES = 100 };

static size_t messages_to[GSO_PORT + 1], bytes_to[GSO_PORT + 1];

int __wrap_sendmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags) {
    (void)fd, (void)count, (void)flags;
    uint16_t port = netaddr_get_port(messages->msg_hdr.msg_name);
    messages->msg_len = (unsigned)messages->msg_hdr.msg_iov->iov_len;
    if (port == NO_GSO_PORT && messages->msg_len > DATAGRAM_BYTES) {
        errno = EMSGSIZE;
        return -1;
    }
    messages_to[port]++;
    bytes_to[port] += messages->msg_len;
    return 1;
}

static void ignore_before_write(struct transport *transport) {
    (void)transport;
}

static void close_handle(uv_handle_t *handle, void *argument) {
    (void)argument;
    uv_close(handle, NULL);
}

static void gso_failure_falls_back_without_loss_on_that_route_only(void **state) {
    (void)state;
    static const struct transport_handlers handlers = {.before_write = ignore_before_write};
    static const struct config_snapshot config = {.settings = {.listen.count = 1, .max_datagram = 1200}};
    static struct context context = {.config = &config};
    static struct transport transport;
    const uint8_t frame[DATAGRAM_BYTES] = {0};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    budget_set_limit(1 << 30);
    assert_int_equal(uv_loop_init(&context.loop), 0);
    assert_true(transport_init(&transport, &context, &handlers, &fd, TABLE_CHUNK_BITS, 0));
    for (size_t flushes = 1; flushes <= 2; flushes++) {
        for (int i = 0; i < 2 * BURST; i++)
            udp_send_unsealed(&transport, &(struct ip_path){.port = NO_GSO_PORT + i / BURST}, frame, sizeof frame);
        transport_flush(&transport);
        assert_int_equal(messages_to[NO_GSO_PORT], flushes * BURST);
        assert_int_equal(messages_to[GSO_PORT], flushes);
        assert_int_equal(bytes_to[GSO_PORT], bytes_to[NO_GSO_PORT]);
    }
    uv_walk(&context.loop, close_handle, NULL);
    uv_run(&context.loop, UV_RUN_DEFAULT);
    uv_loop_close(&context.loop);
    transport_destroy(&transport);
    close(fd);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gso_failure_falls_back_without_loss_on_that_route_only),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
