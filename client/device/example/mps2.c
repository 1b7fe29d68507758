/* The board: Arm's MPS2 with the AN386 image, a Cortex-M4, as qemu-system-arm models it.
 *
 *     UART 0       the console. A line wakes the meter, and is its reading
 *     UART 1       the radio: datagrams in SLIP frames (RFC 1055), which modem.py carries to the relay
 *     deep sleep   a system reset, which keeps only .noinit
 *
 * The model has no flash and no source of randomness, so both come from the host through semihosting. */
#include <mbedtls/memory_buffer_alloc.h>
#include <psa/crypto.h>
#include <string.h>

#include "board.h"

struct uart {
    uint32_t data, state, control, interrupts, divider;
};

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CONSOLE ((volatile struct uart *)0x40004000)
#define RADIO ((volatile struct uart *)0x40005000)
#define SYSTICK_CONTROL REGISTER(0xe000e010)
#define SYSTICK_RELOAD REGISTER(0xe000e014)
#define INTERRUPTS_ENABLE REGISTER(0xe000e100)
#define RESET_CONTROL REGISTER(0xe000ed0c)

enum { UART_TX_FULL = 1, UART_RX_FULL = 2, UART_ON_WITH_RX_INTERRUPT = 0xb, UART_RX_INTERRUPT = 2, UART_DIVIDER = 217 };
enum {
    CONSOLE_IRQ = 0,
    RADIO_IRQ = 2,
    TICK_MS = 10,
    CYCLES_PER_MS = 25000,
    SYSTICK_ON = 7,
    RESET_REQUEST = 0x05fa0004
};
enum { SLIP_END = 0xc0, SLIP_ESCAPE = 0xdb, SLIP_ESCAPED_END = 0xdc, SLIP_ESCAPED_ESCAPE = 0xdd, FRAME_GAP_MS = 1000 };
enum { HOST_OPEN = 1, HOST_CLOSE = 2, HOST_WRITE = 5, HOST_READ = 6, HOST_MODE_READ = 1, HOST_MODE_UPDATE = 3 };
enum { STACK_PAINT = 0x5a };

extern uint8_t data_image[], data_start[], data_end[], bss_end[], stack_bottom[], stack_top[],
    flash_pages[]; /* defined in mps2.ld */

static volatile uint32_t clock_ms;
static uint8_t psa_heap[4096]; /* for Mbed TLS's keys and big numbers */
static uint8_t line[256];
static size_t line_size;

/* ---- Semihosting ---- */

static uintptr_t call_semihosting(uintptr_t operation, uintptr_t first, uintptr_t second, uintptr_t third) {
    const uintptr_t arguments[] = {first, second, third};
    register uintptr_t result __asm__("r0") = operation;
    register const uintptr_t *block __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xab" : "+r"(result) : "r"(block) : "memory");
    return result;
}

/* Reads or writes `size` bytes at the start of the host's file `path`. Returns whether all were transferred. */
static bool transfer_host_file(const char *path, uintptr_t operation, uint8_t *bytes, size_t size) {
    uintptr_t mode = operation == HOST_READ ? HOST_MODE_READ : HOST_MODE_UPDATE;
    uintptr_t file = call_semihosting(HOST_OPEN, (uintptr_t)path, mode, strlen(path));
    bool is_complete = call_semihosting(operation, file, (uintptr_t)bytes, size) == 0;
    call_semihosting(HOST_CLOSE, file, 0, 0);
    return is_complete;
}

const uint8_t *board_flash(enum board_page page) {
    return flash_pages + page * PAGE_BYTES;
}

void board_flash_write(enum board_page page, const struct throng_device_bytes *parts, size_t count) {
    uint8_t *cursor = memset(flash_pages + page * PAGE_BYTES, 0xff, PAGE_BYTES);
    for (size_t i = 0; i < count; cursor += parts[i++].size)
        memcpy(cursor, parts[i].data, parts[i].size);
    transfer_host_file("flash.bin", HOST_WRITE, flash_pages, PAGE_COUNT * PAGE_BYTES);
}

bool board_random(uint8_t *bytes, size_t size) {
    return transfer_host_file("/dev/urandom", HOST_READ, bytes, size);
}

/* Supplies the random bytes with which Mbed TLS blinds X25519. */
psa_status_t mbedtls_psa_external_get_random(mbedtls_psa_external_random_context_t *context, uint8_t *output,
                                             size_t output_size, size_t *output_length) {
    (void)context;
    *output_length = output_size;
    return board_random(output, output_size) ? PSA_SUCCESS : PSA_ERROR_INSUFFICIENT_ENTROPY;
}

/* ---- The UARTs ---- */

uint32_t board_milliseconds(void) {
    return clock_ms;
}

static void uart_write_byte(volatile struct uart *uart, uint8_t byte) {
    while (uart->state & UART_TX_FULL)
        ;
    uart->data = byte;
}

/* Returns the next byte from `uart`, or -1 if none arrives within `wait_ms`. */
static int uart_read_byte(volatile struct uart *uart, uint32_t wait_ms) {
    for (uint32_t start_ms = clock_ms; !(uart->state & UART_RX_FULL);) {
        if (clock_ms - start_ms >= wait_ms)
            return -1;
        __asm__ volatile("wfi");
    }
    return (int)uart->data;
}

void board_radio_open(const char *relay) {
    (void)relay; /* modem.py has the relay's address */
}

void board_radio_send(const uint8_t *datagram, size_t size) {
    uart_write_byte(RADIO, SLIP_END);
    for (size_t i = 0; i < size; i++) {
        uint8_t byte = datagram[i];
        if (byte == SLIP_END || byte == SLIP_ESCAPE) {
            uart_write_byte(RADIO, SLIP_ESCAPE);
            byte = byte == SLIP_END ? SLIP_ESCAPED_END : SLIP_ESCAPED_ESCAPE;
        }
        uart_write_byte(RADIO, byte);
    }
    uart_write_byte(RADIO, SLIP_END);
}

size_t board_radio_receive(uint8_t *datagram, size_t capacity, uint32_t wait_ms) {
    size_t size = 0;
    for (int byte; (byte = uart_read_byte(RADIO, size == 0 ? wait_ms : FRAME_GAP_MS)) >= 0; size++) {
        if (byte == SLIP_END)
            return size <= capacity ? size : 0;
        if (byte == SLIP_ESCAPE)
            byte = uart_read_byte(RADIO, FRAME_GAP_MS) == SLIP_ESCAPED_END ? SLIP_END : SLIP_ESCAPE;
        if (size < capacity)
            datagram[size] = (uint8_t)byte;
    }
    return 0;
}

static void print_text(const char *text) {
    while (*text != '\0')
        uart_write_byte(CONSOLE, (uint8_t)*text++);
}

static void print_number(const char *label, size_t number) {
    size_t scale = 1;
    print_text(label);
    while (scale * 10 <= number)
        scale *= 10;
    for (; scale > 0; scale /= 10)
        uart_write_byte(CONSOLE, (uint8_t)('0' + number / scale % 10));
}

size_t board_measure(uint8_t *reading, size_t capacity) {
    size_t size = line_size < capacity ? line_size : capacity;
    memcpy(reading, line, size);
    return size;
}

static void print_command(const char *label, const uint8_t *command, size_t size) {
    print_text(label);
    for (size_t i = 0; i < size; i++)
        uart_write_byte(CONSOLE, command[i]);
    print_text("\n");
}

void board_run_command(const uint8_t *command, size_t size) {
    print_command("obeyed ", command, size);
}

void board_recover_command(const uint8_t *command, size_t size) {
    print_command("recovered ", command, size);
}

/* ---- From reset to sleep ---- */

static void on_tick(void) {
    clock_ms += TICK_MS;
}

/* Clears the interrupt, whose only purpose is to wake the CPU from wfi. */
static void on_uart_interrupt(void) {
    CONSOLE->interrupts = RADIO->interrupts = UART_RX_INTERRUPT;
}

static void reset_system(void) {
    __asm__ volatile("dsb" ::: "memory"); /* the retained session must be in memory first */
    RESET_CONTROL = RESET_REQUEST;
    for (;;)
        __asm__ volatile("wfi");
}

static void on_fault(void) {
    print_text("fault\n");
    reset_system();
}

static void start_hardware(void) {
    CONSOLE->divider = RADIO->divider = UART_DIVIDER;
    CONSOLE->control = RADIO->control = UART_ON_WITH_RX_INTERRUPT;
    INTERRUPTS_ENABLE = 1 << CONSOLE_IRQ | 1 << RADIO_IRQ;
    SYSTICK_RELOAD = TICK_MS * CYCLES_PER_MS - 1;
    SYSTICK_CONTROL = SYSTICK_ON;
    transfer_host_file("flash.bin", HOST_READ, flash_pages, PAGE_COUNT * PAGE_BYTES);
}

/* Mbed TLS calls this function if its heap is corrupt. */
void board_abort(int code) {
    (void)code;
    on_fault();
}

void on_reset(void) {
    memcpy(data_start, data_image, (uintptr_t)data_end - (uintptr_t)data_start);
    memset(data_end, 0, (uintptr_t)bss_end - (uintptr_t)data_end);
    memset(stack_bottom, STACK_PAINT, (uintptr_t)stack_top - (uintptr_t)stack_bottom - 128);
    start_hardware();
    print_text("asleep\n");
    for (int byte; (byte = uart_read_byte(CONSOLE, UINT32_MAX)) != '\n';)
        if (byte >= 0 && line_size < sizeof line)
            line[line_size++] = (uint8_t)byte;

    mbedtls_memory_buffer_alloc_init(psa_heap, sizeof psa_heap);
    print_number("status ", psa_crypto_init() == PSA_SUCCESS ? meter_wake() : THRONG_DEVICE_PORT_FAILED);
    const uint8_t *unused = stack_bottom;
    while (*unused == STACK_PAINT)
        unused++;
    print_number(" stack ", (uintptr_t)stack_top - (uintptr_t)unused);
    print_text("\n");
    reset_system();
}

static const struct {
    uint8_t *stack;
    void (*exceptions[15])(void), (*interrupts[3])(void);
} vectors
    __attribute__((section(".vectors"), used)) = {stack_top,
                                                  {on_reset, on_fault, on_fault, [14] = on_tick},
                                                  {[CONSOLE_IRQ] = on_uart_interrupt, [RADIO_IRQ] = on_uart_interrupt}};
