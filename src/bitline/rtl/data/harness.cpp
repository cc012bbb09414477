// What surrounds a core in Verilator: its clock, `global` memory, and the link to the host.
// Python drives it through the functions at the end.
//
// The module `bench` has a flip-flop on each of the core's inputs, so what is set here reaches the
// core after the next edge.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "Vbench.h"
#include "verilated.h"
#if VM_TRACE
#include "verilated_vcd_c.h"
#endif

namespace {

enum Space { SHARED = 1, REGISTER = 2, GLOBAL = 3, LINK = 4 };  // as `words.fields` numbers them
enum Record { STARTS, ENDS, WRITES };
enum Stop { REACHED, IDLE, LIMIT };
constexpr int NO_WRITER = 0xff, MOST_BEAT_BYTES = 64;

// Verilator keeps a port of any width as little-endian bytes.
template <typename T> uint8_t *bytes_of(T &port) { return reinterpret_cast<uint8_t *>(&port); }

struct Answer {
    uint64_t cycle;
    uint8_t data[MOST_BEAT_BYTES];
};

// The ports of one of the two movers.
struct Mover {
    CData &read_valid, &read_ready, &read_is_link, &read_first, &read_stop;
    CData &answer_valid, &answer_ready;
    CData &write_valid, &write_ready, &write_is_link, &write_first, &write_stop;
    uint8_t *read_address, *read_data, *write_address, *write_data;
    size_t address_size, data_size;
    std::deque<Answer> answers;
};

#define MOVER(x)                                                                                  \
    Mover {                                                                                       \
        core.x##_read_valid, core.x##_read_ready, core.x##_read_is_link, core.x##_read_first,     \
            core.x##_read_stop, core.x##_answer_valid, core.x##_answer_ready,                     \
            core.x##_write_valid, core.x##_write_ready, core.x##_write_is_link,                   \
            core.x##_write_first, core.x##_write_stop, bytes_of(core.x##_read_address),           \
            bytes_of(core.x##_read_data), bytes_of(core.x##_write_address),                       \
            bytes_of(core.x##_write_data), sizeof core.x##_read_address,                          \
            sizeof core.x##_read_data, {}                                                         \
    }

// A port that serves requests in turn, at so many bytes a cycle.
struct Timing {
    double bytes_per_cycle;
    uint64_t latency_cycles;
    double free = 0;  // the cycle in which it has served all so far
};

struct Bench {
    VerilatedContext context;
    Vbench core{&context};
    Mover movers[2] = {MOVER(host), MOVER(dma)};
    uint64_t cycle = 0, address_mask = 0;
    std::vector<uint8_t> global, to_host;
    std::deque<uint8_t> from_host;
    Timing memory{}, link{};
    bool is_tracing = false;
    std::vector<int64_t> records;  // five numbers each: what, sequencer, cycle or space, and two more
#if VM_TRACE
    std::unique_ptr<VerilatedVcdC> waves;
#endif

    void record(Record what, int sequencer, int64_t a, int64_t b = 0, int64_t c = 0) {
        if (is_tracing) records.insert(records.end(), {what, sequencer, a, b, c});
    }

    uint64_t address(const Mover &mover, const uint8_t *port, int lane) const {
        uint64_t start = 0;
        memcpy(&start, port, mover.address_size);
        return (start + lane) & address_mask;
    }

    // Each access takes whole cycles of the memory's port.
    void occupy_memory(int size_bytes) {
        const double cycles = std::ceil(std::max(size_bytes, 0) / memory.bytes_per_cycle);
        memory.free = std::max<double>(memory.free, cycle) + cycles;
    }

    void serve_read(Mover &mover) {
        Answer answer{};
        const int size_bytes = mover.read_stop - mover.read_first;
        for (int lane = mover.read_first; lane < mover.read_stop; lane++) {
            if (mover.read_is_link) {
                if (from_host.empty()) break;
                answer.data[lane] = from_host.front();
                from_host.pop_front();
            } else if (uint64_t at = address(mover, mover.read_address, lane); at < global.size()) {
                answer.data[lane] = global[at];
            }
        }
        if (mover.read_is_link) {
            link.free += size_bytes / link.bytes_per_cycle;
            answer.cycle = std::ceil(link.free) + link.latency_cycles;
        } else {
            occupy_memory(size_bytes);
            answer.cycle = memory.free + memory.latency_cycles;
        }
        mover.answers.push_back(answer);
    }

    void serve_write(Mover &mover, int sequencer) {
        for (int lane = mover.write_first; lane < mover.write_stop; lane++) {
            const uint8_t byte = mover.write_data[lane];
            if (mover.write_is_link) {
                record(WRITES, sequencer, LINK, to_host.size(), byte);
                to_host.push_back(byte);
            } else {
                const uint64_t at = address(mover, mover.write_address, lane);
                record(WRITES, sequencer, GLOBAL, at, byte);
                if (at < global.size()) global[at] = byte;
            }
        }
        const int size_bytes = mover.write_stop - mover.write_first;
        if (mover.write_is_link)
            link.free = std::max<double>(link.free, cycle) + size_bytes / link.bytes_per_cycle;
        else
            occupy_memory(size_bytes);
    }

    // Sets what the core will see in the cycle that begins.
    void offer(Mover &mover) {
        mover.read_ready = 1;
        mover.answer_valid = !mover.answers.empty() && mover.answers.front().cycle <= cycle;
        if (mover.answer_valid) memcpy(mover.read_data, mover.answers.front().data, mover.data_size);
        // A write is posted, but it waits while the port has more than its latency of work.
        mover.write_ready = mover.write_is_link ? link.free < cycle + 1
                                                : memory.free <= cycle + memory.latency_cycles;
    }

    template <typename Address, typename Data, typename Mask>
    void trace_write(Space space, int writer, Address start, Data &data, Mask &mask, uint64_t wrap) {
        if (writer == NO_WRITER) return;
        for (size_t lane = 0; lane < sizeof data; lane++)
            if (bytes_of(mask)[lane / 8] >> lane % 8 & 1)
                record(WRITES, writer, space, (start + lane) & wrap, bytes_of(data)[lane]);
    }

    void trace() {
        const uint64_t wrap = (uint64_t(1) << LOCAL_ADDRESS_BITS) - 1;
        trace_write(SHARED, core.trace_shared_writer, core.shared_address, core.shared_data,
                    core.shared_mask, wrap);
        trace_write(REGISTER, core.trace_register_writer, core.register_address,
                    core.register_data, core.register_mask, wrap);
        for (size_t n = 0; n < sizeof core.trace_numbers / 4; n++) {
            if (core.trace_ends >> n & 1) record(ENDS, n, cycle);
            if (core.trace_starts >> n & 1) record(STARTS, n, cycle, core.trace_numbers[n]);
        }
    }

    void settle(int clock) {
        core.clk = clock;
        core.eval();
#if VM_TRACE
        if (waves) waves->dump(2 * cycle + clock);
#endif
    }

    void tick() {
        for (int n = 0; n < 2; n++) {
            Mover &mover = movers[n];
            if (mover.answer_valid && mover.answer_ready) mover.answers.pop_front();
            if (mover.write_valid && mover.write_ready) serve_write(mover, n);
            if (mover.read_valid && mover.read_ready) serve_read(mover);
        }
        if (is_tracing) trace();
        cycle++;
        for (Mover &mover : movers) offer(mover);
        settle(0);
        settle(1);
    }
};

}  // namespace

extern "C" {

Bench *bench_open(uint64_t global_bytes, double memory_rate, uint64_t memory_latency,
                  double link_rate, uint64_t link_latency) {
    Bench *bench = new Bench;
    bench->global.resize(global_bytes);
    bench->address_mask = (uint64_t(1) << ADDRESS_BITS) - 1;
    bench->memory = {memory_rate, memory_latency};
    bench->link = {link_rate, link_latency};
    return bench;
}

void bench_close(Bench *bench) {
    bench->core.final();
    delete bench;
}

void bench_reset(Bench *bench) {
    bench->core.rst = 1;
    bench->tick();
    bench->core.rst = 0;
    bench->tick();
    for (Mover &mover : bench->movers) mover.answers.clear(), mover.answer_valid = 0;
    bench->from_host.clear();
    bench->to_host.clear();
}

// Returns whether the file could be opened. An empty path ends the waveform.
int bench_waves(Bench *bench, const char *path) {
#if VM_TRACE
    bench->waves.reset();
    if (!*path) return 1;
    bench->context.traceEverOn(true);
    bench->waves = std::make_unique<VerilatedVcdC>();
    bench->core.trace(bench->waves.get(), 99);
    bench->waves->open(path);
    return bench->waves->isOpen();
#else
    return !*path;
#endif
}

void bench_global(Bench *bench, uint64_t address, const uint8_t *data, uint64_t size_bytes) {
    std::copy_n(data, size_bytes, bench->global.begin() + address);
}

// Each write is three words: its address, its data and its mask. Returns how many ended in time.
uint64_t bench_write(Bench *bench, const uint32_t *writes, uint64_t count, uint64_t most_cycles) {
    Vbench &core = bench->core;
    uint64_t ended = 0;
    core.bus_write = 1;
    for (uint64_t waited = 0; ended < count && waited < most_cycles; waited++) {
        core.bus_address = writes[3 * ended];
        core.bus_data = writes[3 * ended + 1];
        core.bus_mask = writes[3 * ended + 2];
        bench->tick();
        if (core.bus_ready) ended++, waited = 0;
    }
    core.bus_write = 0;
    return ended;
}

// It takes a cycle.
uint32_t bench_read(Bench *bench, uint32_t address) {
    bench->core.bus_address = address;
    bench->tick();
    return bench->core.bus_read_data;
}

// Runs until a register of the bus has a value, or the core has nothing to do.
int bench_run(Bench *bench, uint32_t address, uint32_t value, uint64_t most_cycles) {
    for (uint64_t cycle = 0; cycle < most_cycles; cycle++) {
        if (bench_read(bench, address) == value) return REACHED;
        if (!bench->core.busy) return IDLE;
    }
    return LIMIT;
}

void bench_send(Bench *bench, const uint8_t *data, uint64_t size_bytes) {
    bench->from_host.assign(data, data + size_bytes);
    bench->link.free = bench->cycle;
}

// Returns how many bytes the core has sent, and copies as many of them as there is room for.
uint64_t bench_receive(Bench *bench, uint8_t *data, uint64_t room_bytes) {
    const uint64_t size_bytes = bench->to_host.size();
    std::copy_n(bench->to_host.begin(), std::min(size_bytes, room_bytes), data);
    bench->to_host.clear();
    return size_bytes;
}

void bench_trace(Bench *bench, int is_on) {
    bench->is_tracing = is_on;
    bench->records.clear();
}

const int64_t *bench_records(Bench *bench, uint64_t *count) {
    *count = bench->records.size();
    return bench->records.data();
}

}
