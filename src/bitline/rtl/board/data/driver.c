/* The four calls of a driver, for the core on the board. */
#include "board.h"

#define NO_TURN (-1)

static const uint32_t *control, *control_end; /* the writes that must follow each reset */
static uint32_t launches, turns;              /* since the last reset */
static int32_t pending_turn = NO_TURN;

/* Make writes on the host's bus, each of which is an address and then its data. */
static void replay(const uint32_t *write, const uint32_t *end) {
#pragma GCC unroll 8
    for (; write != end; write += 2) WORD(write[0]) = write[1];
}

static int wait_for(volatile uint32_t *counter, uint32_t value) {
    for (;;) {
        uint32_t status = CORE_STATUS; /* read first: the core may reach the value and then rest */
        if (*counter == value) return 0;
        if (!(status & STATUS_BUSY)) return ERROR_DEADLOCK;
    }
}

static int wait_until_idle(void) {
    while (CORE_STATUS & STATUS_BUSY) {}
    return CORE_STATUS & STATUS_FAULT ? ERROR_INDEX : 0;
}

static int restart(void) {
    BOARD_CORE_RESET = 1;
    replay(control, control_end);
    launches = turns = 0;
    return wait_until_idle();
}

/* The core moves a tensor to or from RAM by itself, so its turn waits until it has the address. */
static int take_turn(const void *tensor) {
    BOARD_LINK_ADDRESS = (uintptr_t)tensor;
    CORE_TURN = (launches - 1) * HOST_TURNS + pending_turn;
    pending_turn = NO_TURN;
    return wait_for(&CORE_HOST_DONE, ++turns);
}

/* Outside a turn, the data is a list of writes. The one for the program's address starts it. */
static int core_write(void *context, uint64_t address, const void *data, size_t size) {
    if (pending_turn != NO_TURN) return take_turn(data);
    const uint32_t *first = data, *end = first + size / sizeof *first;
    if (address != PROGRAM_ADDRESS) {
        replay(first, end);
        return 0;
    }
    control = first;
    control_end = end;
    return restart();
}

static int core_read(void *context, uint64_t address, void *data, size_t size) {
    return take_turn(data);
}

static int core_launch(void *context, uint64_t program) {
    int error = launches == MOST_INFERENCES ? restart() : 0;
    CORE_CYCLES = 0;
    CORE_LAUNCHES = ++launches;
    return error;
}

static int core_wait(void *context, uint64_t program, int32_t turn) {
    int error = pending_turn == NO_TURN ? 0 : take_turn(NULL); /* a host segment moves nothing */
    if (error) return error;
    pending_turn = turn;
    if (turn != NO_TURN) return 0;
    error = wait_for(&CORE_FINISHES, launches * QUEUES);
    return error ? error : wait_until_idle();
}

const bitline_driver core_driver = {NULL, core_write, core_read, core_launch, core_wait};
