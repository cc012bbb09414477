// The board in Verilator. Python drives its pins, and a logic analyzer notes when any changes.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "Vbitline_board.h"
#include "Vbitline_board__Dpi.h"
#include "verilated.h"
#include "verilated_vcd_c.h"

namespace {

enum Pin { CS_N, SCK, MOSI, RST, MISO, UART_TX, READY, TRAPPED };  // as `pins.Pin` numbers them
constexpr uint64_t HALF_CYCLE_PS = 500000 / CLOCK_MHZ;

thread_local const uint8_t *preloaded;
thread_local int preloaded_bytes;

struct Board {
    VerilatedContext context;
    Vbitline_board top{&context};
    std::unique_ptr<VerilatedVcdC> waves;
    uint64_t cycle = 0;
    int64_t levels = -1;
    std::vector<int64_t> changes;  // two numbers each: the cycle, and the levels from then on

    void settle(int clock) {
        top.clk = clock;
        top.eval();
        if (waves) waves->dump((2 * cycle + clock) * HALF_CYCLE_PS);
    }

    void tick() {
        settle(0);
        const int64_t now = top.spi_cs_n << CS_N | top.spi_sck << SCK | top.spi_mosi << MOSI |
                            top.rst << RST | top.spi_miso << MISO | top.uart_tx << UART_TX |
                            top.ready << READY | top.trapped << TRAPPED;
        if (now != levels) changes.insert(changes.end(), {int64_t(cycle), now});
        levels = now;
        settle(1);
        cycle++;
    }
};

}  // namespace

extern "C" {

int preloaded_size() { return preloaded_bytes; }
char preloaded_byte(int at) { return preloaded[at]; }

Board *board_open(const uint8_t *memory, int size_bytes) {
    preloaded = memory;
    preloaded_bytes = size_bytes;
    Board *board = new Board;
    board->context.traceEverOn(true);
    board->top.eval();  // in which the memory takes its bytes
    return board;
}

void board_close(Board *board) {
    board->waves.reset();
    board->top.final();
    delete board;
}

// Returns whether the file could be opened. An empty path ends the waveform.
int board_waves(Board *board, const char *path) {
    board->waves.reset();
    if (!*path) return 1;
    board->waves = std::make_unique<VerilatedVcdC>();
    board->top.trace(board->waves.get(), 99);
    board->waves->open(path);
    return board->waves->isOpen();
}

// Holds the input pins at each of these levels in turn.
void board_drive(Board *board, const uint8_t *levels, int count, int cycles_each) {
    for (int n = 0; n < count; n++) {
        board->top.spi_cs_n = levels[n] >> CS_N & 1;
        board->top.spi_sck = levels[n] >> SCK & 1;
        board->top.spi_mosi = levels[n] >> MOSI & 1;
        board->top.rst = levels[n] >> RST & 1;
        for (int held = 0; held < cycles_each; held++) board->tick();
    }
}

// Runs until one of these pins is high, or for so many cycles. Returns the levels.
int board_wait(Board *board, int pins, int most_cycles) {
    for (int n = 0; n < most_cycles && !(board->levels & pins); n++) board->tick();
    return board->levels;
}

int64_t board_count_changes(Board *board) { return board->changes.size() / 2; }

void board_take_changes(Board *board, int64_t *changes) {
    std::copy(board->changes.begin(), board->changes.end(), changes);
    board->changes.clear();
}

}
