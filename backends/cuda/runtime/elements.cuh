/* Elements of each dtype: their types, and how to read, convert and write them, singly or in packs. */
#ifndef MOTH_ELEMENTS_CUH
#define MOTH_ELEMENTS_CUH

#include "common/scalar.h"
#include "moth.h"

#include <cuda_runtime.h>
#include <type_traits>

#define ANYWHERE __host__ __device__ inline

ANYWHERE constexpr int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

ANYWHERE constexpr int64_t larger(int64_t a, int64_t b) {
    return a > b ? a : b;
}

ANYWHERE constexpr int64_t divide_up(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

/* The types in memory that C++ lacks. Any byte but 0 is true. */
struct boolean {
    uint8_t bits;
};
struct float16 {
    uint16_t bits;
};
struct bfloat16 {
    uint16_t bits;
};

template <class S> constexpr bool is_half = std::is_same_v<S, float16> || std::is_same_v<S, bfloat16>;
template <class S> constexpr bool is_float = is_half<S> || std::is_floating_point_v<S>;

/* What ops on elements of S compute in, and what they keep totals in. */
template <class S>
using computing = std::conditional_t<is_half<S>, float, std::conditional_t<is_float<S>, S, int64_t>>;
template <class S> using wide = std::conditional_t<is_float<S>, double, int64_t>;

/* Signed overflow is undefined in device code, so integers are added and multiplied in this. */
template <class T> using wrapping = std::conditional_t<is_float<T>, T, uint64_t>;

template <class T> ANYWHERE bool is_nan(T x) {
    return x != x; /* NOLINT(misc-redundant-expression) */
}

template <class T> ANYWHERE T multiply_add(T a, T b, T c) {
    if constexpr (is_float<T>)
        return fma(a, b, c);
    else
        return a * b + c;
}

/* Converts as the CPU does. The GPU's own instructions for the 16-bit floats round in the same way. Before
 * sm_80 it has none for bfloat16. */
template <class To, class From> ANYWHERE To convert(From x) {
    if constexpr (std::is_same_v<To, From>) {
        return x;
    } else if constexpr (std::is_same_v<From, boolean>) {
        return convert<To>((uint8_t)(x.bits != 0));
#ifdef __CUDA_ARCH__
    } else if constexpr (std::is_same_v<From, float16>) {
        float widened;
        asm("cvt.f32.f16 %0, %1;" : "=f"(widened) : "h"(x.bits));
        return convert<To>(widened);
    } else if constexpr (std::is_same_v<To, float16> || (is_half<To> && __CUDA_ARCH__ >= 800)) {
        uint16_t bits;
        if constexpr (std::is_same_v<To, float16>)
            asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(convert<float>(x)));
        else
            asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(convert<float>(x)));
        return {bits};
#endif
    } else if constexpr (is_half<From>) {
        return convert<To>(std::is_same_v<From, float16> ? float16_to_float(x.bits)
                                                         : bfloat16_to_float(x.bits));
    } else if constexpr (is_half<To>) {
        return {std::is_same_v<To, float16> ? float16_from_float((float)x) : bfloat16_from_float((float)x)};
    } else if constexpr (std::is_same_v<To, boolean>) {
        return {x != 0};
    } else if constexpr (is_float<From> && !is_float<To>) {
        return (To)integer_from_float(x);
    } else {
        return (To)x;
    }
}

/* Calls `use` with an element of a dtype's type, for it to name by decltype. */
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Use> ANYWHERE auto with_float(moth_dtype dtype, Use use) {
    switch (dtype) {
    case MOTH_FLOAT16:
        return use(float16{});
    case MOTH_BFLOAT16:
        return use(bfloat16{});
    case MOTH_FLOAT32:
        return use(float{});
    default:
        return use(double{});
    }
}

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Use> ANYWHERE auto with_dtype(moth_dtype dtype, Use use) {
    switch (dtype) {
    case MOTH_BOOL:
        return use(boolean{});
    case MOTH_UINT8:
        return use(uint8_t{});
    case MOTH_INT8:
        return use(int8_t{});
    case MOTH_INT32:
        return use(int32_t{});
    case MOTH_INT64:
        return use(int64_t{});
    default:
        return with_float(dtype, use);
    }
}

/* Calls `use` with the type that a dtype computes in, so that three kernels serve all dtypes. */
template <class Use> auto with_computing(moth_dtype dtype, Use use) {
    return dtype <= MOTH_INT64 ? use(int64_t{}) : dtype == MOTH_FLOAT64 ? use(double{}) : use(float{});
}

/* Calls `use` with an unsigned type of the dtype's size, to move elements without looking at them. */
template <class Use> auto with_bits(moth_dtype dtype, Use use) {
    int size = moth_dtype_size(dtype);
    return size == 1   ? use(uint8_t{})
           : size == 2 ? use(uint16_t{})
           : size == 4 ? use(uint32_t{})
                       : use(uint64_t{});
}

ANYWHERE int size_of(moth_dtype dtype) {
    return with_dtype(dtype, [](auto x) { return (int)sizeof x; });
}

/* The dtype in which a 16-bit float is computed. Any other is itself. */
inline moth_dtype widened(moth_dtype dtype) {
    return size_of(dtype) == 2 ? MOTH_FLOAT32 : dtype;
}

template <class S> bool is_of(moth_dtype dtype) {
    return with_dtype(dtype, [](auto x) { return std::is_same_v<decltype(x), S>; });
}

/* Elements whose dtype is known only at run time. All threads take the same branch, so it costs little. */
struct elements {
    void *data;
    moth_dtype dtype;

    template <class T> ANYWHERE T load(int64_t offset) const {
        return with_dtype(dtype, [&](auto x) { return convert<T>(((const decltype(x) *)data)[offset]); });
    }

    template <class T> ANYWHERE void store(int64_t offset, T value) const {
        with_dtype(dtype, [&](auto x) { ((decltype(x) *)data)[offset] = convert<decltype(x)>(value); });
    }
};

/* Of no tensor, they have no data. */
inline elements elements_of(const moth_tensor *x) {
    return x ? elements{x->data, x->dtype} : elements{};
}

/* N elements that one instruction loads or stores. */
template <class S, int N = 16 / sizeof(S)> struct alignas(sizeof(S) * N) pack {
    static constexpr int count = N;
    S at[N];
};

inline bool is_aligned(const void *address, int64_t bytes) {
    return (uintptr_t)address % (uintptr_t)bytes == 0;
}

#endif
