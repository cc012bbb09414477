// The builder for kernels in C++17. It is all in headers, and links to nothing.
//
//     void kernel(bitline::Kernel &k, bitline::Tensor x, bitline::Tensor y) { k.copy(y, x); }
//     BITLINE_KERNEL(kernel)
//
// Leave out each last parameter `where`: it gives errors the file and the line of the call.
#ifndef BITLINE_KERNEL_H
#define BITLINE_KERNEL_H

#include <algorithm>
#include <exception>
#include <limits>
#include <tuple>
#include <utility>

#include "bitline_channel.h"
#include "bitline_tiling.h"

namespace bitline {

using Shape = std::vector<int64_t>;
inline constexpr std::nullopt_t none = std::nullopt;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Tensor;

namespace detail {
template <class T> inline constexpr bool is_vector = false;
template <class T> inline constexpr bool is_vector<std::vector<T>> = true;
template <class T> inline constexpr bool is_optional = false;
template <class T> inline constexpr bool is_optional<std::optional<T>> = true;
}  // namespace detail

// A tiling field, an attribute, a key of the chip or an operand. It converts to a number or a
// string when it is assigned to one, and a number that does not fit the type is an error.
struct Value : detail::Handle {
    using Where = detail::Where;
    Where origin;  // A conversion has no parameters, so it is blamed on the value's own line.

    // An item of a list, or a field of a struct.
    Value at(detail::Argument key, Where where = Where()) const {
        return made("item", where, {*this, key});
    }
    int64_t size(Where where = Where()) const {
        return made("length", where, {*this}).as<int64_t>(where);
    }

    // T is a number, std::string, Tensor or Value, or a std::vector or std::optional of those.
    template <class T>
    T as(Where where = Where()) const {
        if constexpr (std::is_same_v<T, Value>) {
            return *this;
        } else if constexpr (std::is_same_v<T, Tensor>) {
            return detail::keep<T>("tensor", where, {*this});
        } else if constexpr (std::is_same_v<T, std::string>) {
            return detail::ask<T>("text", where, {*this});
        } else if constexpr (detail::is_optional<T>) {
            if (made("is_absent", where, {*this}).as<bool>(where)) return none;
            return as<typename T::value_type>(where);
        } else if constexpr (detail::is_vector<T>) {
            T items;
            for (int64_t i = 0, count = size(where); i < count; i++)
                items.push_back(at(i, where).as<typename T::value_type>(where));
            return items;
        } else if constexpr (std::is_floating_point_v<T>) {
            return static_cast<T>(detail::ask<std::vector<double>>("real", where, {*this})[0]);
        } else {
            static_assert(std::is_integral_v<T>, "an operand or a value cannot have this type");
            using Limits = std::numeric_limits<T>;
            return static_cast<T>(
                detail::ask<Shape>("whole", where, {*this, +Limits::min(), +Limits::max()})[0]);
        }
    }
    template <class T, detail::IfNumber<T> = 0>
    operator T() const { return as<T>(origin); }
    operator std::string() const { return as<std::string>(origin); }

    static Value made(const char *verb, Where where, detail::Arguments arguments) {
        Value value = detail::keep<Value>(verb, where, arguments);
        value.origin = where;
        return value;
    }
};

// Python's start:stop:step. Slice() is a whole axis, and `none` leaves out a bound.
struct Slice {
    struct Bound {
        std::optional<int64_t> number;
        template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
        Bound(T number) : number(number) {}
        Bound(const Value &value) : number(value.as<int64_t>(value.origin)) {}
        Bound(std::nullopt_t) {}
    };
    std::optional<int64_t> start, stop, step;

    Slice() = default;
    Slice(Bound start, Bound stop, Bound step = none)
        : start(start.number), stop(stop.number), step(step.number) {}
};

// Without this, NumPy's x[rows, cols] would compile, and mean x[cols].
template <class T>
Slice operator,(const Slice &first, const T &) {
    static_assert(sizeof(T) == 0, "several indices need braces: write x[{a, b}]");
    return first;
}

inline constexpr struct Ellipsis {} ellipsis;

// What stands for one axis in brackets: a number, a Slice, `none` for a new axis, or `ellipsis`.
struct Index : detail::Argument {
    using Where = detail::Where;
    Where where;

    template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
    Index(T number, Where where = Where()) : Argument(+number), where(where) {}
    Index(const Value &value, Where where = Where()) : Index(value.as<int64_t>(where), where) {}
    Index(std::nullopt_t, Where where = Where()) : Argument(none), where(where) {}
    Index(Ellipsis, Where where = Where()) : Argument("..."), where(where) {}
    Index(const Slice &slice, Where where = Where())
        : Argument({bound(slice.start), bound(slice.stop), bound(slice.step)}), where(where) {}

private:
    static Argument bound(std::optional<int64_t> x) { return x ? Argument(*x) : Argument(none); }
};

struct Temporary;

// A buffer, or a view of one. Copying a Tensor copies no elements.
struct Tensor : detail::Handle {
    using Where = detail::Where;

    Tensor() = default;
    // The buffer would be freed at once: write `auto a = k.temporary(...)`.
    Tensor(Temporary &&) = delete;

    Shape shape(Where where = Where()) const {
        if (slot && slot->shape) return *slot->shape;
        Shape lengths = detail::ask<Shape>("shape", where, {*this});
        return *(slot->shape = lengths);
    }
    // The length of one axis. -1 is the last.
    int64_t shape(int64_t axis, Where where = Where()) const {
        Shape lengths = shape(where);
        int64_t count = lengths.size();
        if (-count <= axis && axis < count) return lengths[(axis + count) % count];
        return detail::ask<Shape>("no_axis", where, {*this, axis})[0];
    }
    int64_t rank(Where where = Where()) const { return shape(where).size(); }
    int64_t size(Where where = Where()) const {
        int64_t elements = 1;
        for (int64_t length : shape(where)) elements *= length;
        return elements;
    }
    std::string dtype(Where where = Where()) const {
        if (slot && slot->dtype) return *slot->dtype;
        std::string name = detail::ask<std::string>("dtype", where, {*this});
        return *(slot->dtype = name);
    }
    std::string scope(Where where = Where()) const {
        return detail::ask<std::string>("scope", where, {*this});
    }

    Tensor operator[](const Index &index) const { return (*this)[{index}]; }
    Tensor operator[](std::initializer_list<Index> indices) const {
        return (*this)[std::vector<Index>(indices)];
    }
    Tensor operator[](const std::vector<Index> &indices) const {
        if (indices.empty()) return *this;
        return detail::keep<Tensor>("index", indices[0].where, {*this, indices});
    }
    Tensor reshape(detail::Argument shape, Where where = Where()) const {
        return detail::keep<Tensor>("reshape", where, {*this, shape});
    }
    Tensor transpose(detail::Argument axes = Shape(), Where where = Where()) const {
        return detail::keep<Tensor>("transpose", where, {*this, axes});
    }
    Tensor T(Where where = Where()) const { return transpose(Shape(), where); }
};

// A buffer that is freed at the end of its variable's block.
struct Temporary : Tensor {
    Temporary(const Tensor &buffer, Where where) : Tensor(buffer), block(buffer), where(where) {}
    Temporary(const Temporary &) = delete;
    Temporary &operator=(const Temporary &) = delete;
    ~Temporary() {
        if (!std::uncaught_exceptions()) detail::send("end_block", where, {block});
    }

private:
    Tensor block;  // It stays, even if a view is assigned to this through a reference.
    Where where;
};

// The builder of one core's work. Operations take effect in the order of the calls.
class Kernel {
    using Where = detail::Where;
    using Argument = detail::Argument;
    using Text = const std::string &;

public:
    const int64_t core, cores;
    const uint64_t tiling_key;

    explicit Kernel(Where where)
        : core(Value::made("builder", where, {"core"})),
          cores(Value::made("builder", where, {"cores"})),
          tiling_key(Value::made("builder", where, {"tiling_key"})) {}
    Kernel(const Kernel &) = delete;

    Value tiling(Text name, Where where = Where()) const {
        return Value::made("builder", where, {"tiling"}).at(name, where);
    }
    // Use BITLINE_GET_TILING, which knows the struct's fields.
    template <class Data>
    Data tiling_struct(const char *fields, Where where = Where()) const {
        Data data;
        auto bytes = detail::ask<std::string>("struct", where, {fields, sizeof data});
        std::memcpy(&data, bytes.data(), sizeof data);
        return data;
    }
    Value attr(Text name, Where where = Where()) const {
        return Value::made("attr", where, {name});
    }
    Value attr(Text name, Argument otherwise, Where where = Where()) const {
        return Value::made("attr", where, {name, otherwise});
    }
    // A key of the chip file, such as "memory.shared.size".
    Value chip(Text key, Where where = Where()) const { return Value::made("chip", where, {key}); }
    // The inputs and then the outputs, for a kernel that takes any number of them.
    Value operands(Where where = Where()) const { return Value::made("operands", where, {}); }

    Tensor alloc(Text name, Text scope, Argument shape, Text dtype, int64_t buffering = 1,
                 Where where = Where()) {
        return detail::keep<Tensor>("alloc", where, {name, scope, shape, dtype, buffering});
    }
    [[nodiscard]] Temporary temporary(Text name, Text scope, Argument shape, Text dtype,
                                      int64_t buffering = 1, Where where = Where()) {
        Tensor buffer =
            detail::keep<Tensor>("temporary", where, {name, scope, shape, dtype, buffering});
        return Temporary(buffer, where);
    }
    void free(const Tensor &buffer, Where where = Where()) {
        detail::send("free", where, {buffer});
    }

    void copy(const Tensor &dst, const Tensor &src, Where where = Where()) {
        detail::send("copy", where, {dst, src});
    }
    // Each argument is a Tensor, a number or a Value.
    void vector(Text fn, const Tensor &dst, Argument a, Where where = Where()) {
        detail::send("vector", where, {fn, dst, a});
    }
    void vector(Text fn, const Tensor &dst, Argument a, Argument b, Where where = Where()) {
        detail::send("vector", where, {fn, dst, a, b});
    }
    void vector(Text fn, const Tensor &dst, Argument a, Argument b, Argument c,
                Where where = Where()) {
        detail::send("vector", where, {fn, dst, a, b, c});
    }
    // `axis` is a number, several in braces, or `none` for all.
    void reduce(Text fn, const Tensor &dst, const Tensor &src, Argument axis = -1,
                bool accumulate = false, Where where = Where()) {
        detail::send("reduce", where, {fn, dst, src, axis, accumulate});
    }
    void matmul(const Tensor &dst, const Tensor &a, const Tensor &b, bool accumulate = false,
                Where where = Where()) {
        detail::send("matmul", where, {dst, a, b, accumulate});
    }
    void barrier(Where where = Where()) { detail::send("barrier", where, {}); }

    // Ends the build with this error, unless the condition holds.
    void require(bool condition, Text problem, Where where = Where()) const {
        if (!condition) detail::ask<std::string>("refuse", where, {problem});
    }
};

namespace detail {

template <class... Operands, size_t... place>
void call(void (*function)(Kernel &, Operands...), Kernel &k, Where where,
          std::index_sequence<place...>) {
    if constexpr (sizeof...(Operands) > 0) send("takes", where, {sizeof...(Operands)});
    std::tuple<std::decay_t<Operands>...> operands{
        k.operands(where).at(place, where).template as<std::decay_t<Operands>>(where)...};
    send("start", where, {});
    function(k, std::get<place>(operands)...);
}

template <class... Operands>
int run(void (*function)(Kernel &, Operands...), int count, char **words, Where where = Where()) {
    if (count != 3) {
        std::fputs("This is a kernel, which `bitline kernel` builds and runs.\n", stderr);
        return 2;
    }
    open_channel(std::atoi(words[1]), std::atoi(words[2]));
    try {
        Kernel k(where);
        call(function, k, where, std::index_sequence_for<Operands...>());
        send("return", where, {});
    } catch (const std::exception &error) {
        send("throw", where, {error.what()});
    } catch (...) {
        send("throw", where, {"it is no std::exception"});
    }
    return 0;
}

}  // namespace detail
}  // namespace bitline

// The tiling data, as a struct that BITLINE_TILING_STRUCT declares. Fields are matched by name.
#define BITLINE_GET_TILING(k, Type) ((k).tiling_struct<Type>(Type##_fields))

// Names the kernel's function. It stands once, outside any namespace.
#define BITLINE_KERNEL(function) \
    int main(int bitline_count, char **bitline_words) { \
        return bitline::detail::run(function, bitline_count, bitline_words); \
    }

#endif
