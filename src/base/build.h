/* What this build keeps. tools/selection/build.mk defines the macros named BUILD_*; without them, it is all.
 *
 * Each test here folds to a constant, even in a static table. A row that is left out then points to no
 * function, and the compiler and the linker drop what nothing else uses. */
#ifndef MOTH_BUILD_H
#define MOTH_BUILD_H

/* `text` is a literal: an op's name, with or without its overload, or its schema. */
#ifdef BUILD_OPS
#define STARTS_WITH(text, start) (__builtin_strncmp(text, start, sizeof(start) - 1) == 0)
#define NAMES_OP(text, name) (STARTS_WITH(text "(", name "(") || STARTS_WITH(text, name "."))
#define KEEPS_OP(text) (BUILD_OPS(NAMES_OP, text))
#else
#define KEEPS_OP(text) 1
#endif

#define IF_KEPT(text, pointer) (KEEPS_OP(text) ? (pointer) : NULL)

/* A bit for each moth_dtype. */
#ifndef BUILD_DTYPES
#define BUILD_DTYPES ((1 << (MOTH_FLOAT64 + 1)) - 1)
#endif
#define KEEPS_DTYPE(dtype) (BUILD_DTYPES >> (dtype)&1)
#define KEEPS_EVERY_DTYPE (BUILD_DTYPES == (1 << (MOTH_FLOAT64 + 1)) - 1)

/* The end of each error about what is not there. */
#define LEFT_OUT "was left out of this build of Moth"

/* FLATTEN gives a hot function its own copy of all that it calls. A size build shares them instead, and has
 * no paths that only save time. */
#ifdef __OPTIMIZE_SIZE__
#define FLATTEN
enum { IS_FOR_SPEED = 0 };
#else
enum { IS_FOR_SPEED = 1 };
#define FLATTEN __attribute__((flatten))
#endif

/* A build without graphs defers no op. */
#ifdef BUILD_WITHOUT_GRAPHS
enum { HAS_GRAPHS = 0 };
#else
enum { HAS_GRAPHS = 1 };
#endif

/* A build without CUDA runs no op through the host. */
#ifdef BUILD_WITHOUT_cuda
enum { HAS_CUDA = 0 };
#else
enum { HAS_CUDA = 1 };
#endif

/* A build with only the core's scripts has no autograd. */
#ifdef BUILD_LEFT_OUT_MODULES
enum { HAS_AUTOGRAD = 0 };
#else
enum { HAS_AUTOGRAD = 1 };
#endif

#endif
