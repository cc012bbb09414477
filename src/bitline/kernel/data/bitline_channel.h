// How a kernel's calls reach Bitline's builder. Kernels include bitline_kernel.h, and not this.
//
// The kernel is a process of its own, and knows none of the builder's rules. It sends each call as
// a line of JSON, [verb, file, line, arguments...], and waits only if it needs an answer. Tensors
// and other values stay with the builder, under numbers that this side chooses.
#ifndef BITLINE_CHANNEL_H
#define BITLINE_CHANNEL_H

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

namespace bitline::detail {

// As a default argument, this is the place of the call.
struct Where {
    const char *file;
    int line;
    explicit Where(const char *file = __builtin_FILE(), int line = __builtin_LINE())
        : file(file), line(line) {}
};

inline int channel = -1;
inline unsigned alarm_seconds = 0;

inline void open_channel(int descriptor, unsigned seconds) {
    channel = descriptor;
    alarm_seconds = seconds;
    fcntl(channel, F_SETFD, FD_CLOEXEC);
    rlimit no_core_file = {0, 0};
    setrlimit(RLIMIT_CORE, &no_core_file);
    setvbuf(stdout, nullptr, _IONBF, 0);  // so that what it prints is not lost in a crash
}

// A slot is a number under which the builder keeps a value, and what is known of that value.
struct Slot {
    int64_t number;
    std::optional<std::vector<int64_t>> shape;
    std::optional<std::string> dtype;

    Slot() {
        static int64_t count = 0;
        if (unused().empty()) unused().push_back(count++);
        number = unused().back();
        unused().pop_back();
    }
    Slot(const Slot &) = delete;
    // Numbers are used again, so the builder keeps no more values than the kernel does.
    ~Slot() { unused().push_back(number); }

    static std::vector<int64_t> &unused() {
        static auto *numbers = new std::vector<int64_t>;  // It outlives a kernel's statics.
        return *numbers;
    }
};

struct Handle {
    std::shared_ptr<Slot> slot;
};

template <class T>
using IfNumber = std::enable_if_t<std::is_arithmetic_v<T>, int>;

// An argument of a call, as JSON. The builder checks whether it is of the right kind.
struct Argument {
    std::string json;

    template <class T, IfNumber<T> = 0>
    Argument(T number) {
        if constexpr (std::is_same_v<T, bool>) {
            json = number ? "true" : "false";
        } else if constexpr (std::is_integral_v<T>) {
            json = std::to_string(number);
        } else {
            // Its bits are exact, and do not depend on the locale.
            double real = number;
            int64_t bits;
            std::memcpy(&bits, &real, sizeof bits);
            json = "{\"bits\":" + std::to_string(bits) + "}";
        }
    }
    Argument(const char *text) : json("\"") {
        for (; *text; text++) {
            unsigned char byte = *text;
            char escape[8];
            if (byte >= ' ' && byte != '"' && byte != '\\') {
                json += *text;
            } else {
                std::snprintf(escape, sizeof escape, "\\u%04x", byte);
                json += escape;
            }
        }
        json += '"';
    }
    Argument(const std::string &text) : Argument(text.c_str()) {}
    Argument(std::nullopt_t) : json("null") {}
    Argument(const Handle &x)
        : json(x.slot ? "{\"slot\":" + std::to_string(x.slot->number) + "}" : "null") {}
    Argument(std::initializer_list<Argument> items) { list(items); }
    template <class T>
    Argument(const std::vector<T> &items) { list(items); }

    template <class Items>
    void list(const Items &items) {
        json = "[";
        for (const auto &item : items) json += (json.size() > 1 ? "," : "") + Argument(item).json;
        json += ']';
    }
};

using Arguments = std::initializer_list<Argument>;

// If the builder has gone, nothing is left to do, so these two then end the process.
inline void send(const char *verb, Where where, Arguments arguments) {
    alarm(alarm_seconds);  // in case whoever would stop a hang has itself been killed
    std::string line = "[" + Argument(verb).json + "," + Argument(where.file).json;
    line += "," + std::to_string(where.line);
    for (const Argument &argument : arguments) line += "," + argument.json;
    line += "]\n";
    for (size_t sent = 0; sent < line.size();) {
        ssize_t count = write(channel, line.data() + sent, line.size() - sent);
        if (count < 0 && errno != EINTR) _exit(1);
        if (count > 0) sent += count;
    }
}

inline void receive(void *place, size_t size) {
    for (size_t received = 0; received < size;) {
        ssize_t count = read(channel, static_cast<char *>(place) + received, size - received);
        if (count == 0 || (count < 0 && errno != EINTR)) _exit(1);
        if (count > 0) received += count;
    }
}

// Sends a call and returns its answer, which comes as a count of bytes and then those bytes.
template <class Items>
Items ask(const char *verb, Where where, Arguments arguments) {
    send(verb, where, arguments);
    int64_t size_bytes;
    receive(&size_bytes, sizeof size_bytes);
    Items items;
    items.resize(size_bytes / sizeof items[0]);
    receive(items.data(), size_bytes);
    return items;
}

// Sends a call whose result stays with the builder.
template <class Result>
Result keep(const char *verb, Where where, Arguments arguments) {
    Result result;
    result.slot = std::make_shared<Slot>();
    send("keep", where, {result.slot->number, verb, Argument(arguments)});
    return result;
}

}  // namespace bitline::detail

#endif
