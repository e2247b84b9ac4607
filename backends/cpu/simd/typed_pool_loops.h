/* The loops of pool_loops.h, for one type T. INDEX is an integer of its size. */

#include "typed_vector.h"

#define INDICES TYPED(indices)
#define WINDOW TYPED(window)

typedef INDEX INDICES __attribute__((vector_size(VECTOR_BYTES)));

/* One window of up to WIDTH images. */
typedef struct {
    pool_images images;
    const T *x[WIDTH]; /* a lane without an image of its own repeats the first */
    int64_t size, windows, index;
    grid elements;
} WINDOW;

ALWAYS_INLINE VECTOR TYPED(read)(const WINDOW *window, int64_t i, int64_t j) {
    VECTOR values = {0};
    UNROLLED for (int lane = 0; lane < WIDTH; lane++) values[lane] =
        window->x[lane][grid_at(window->elements, i, j)];
    return values;
}

ALWAYS_INLINE void TYPED(write)(const WINDOW *window, VECTOR values) {
    UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
        if (lane < window->images.count)
            ((T *)window->images.result)[lane * window->windows + window->index] = values[lane];
    }
}

ALWAYS_INLINE void TYPED(max)(const WINDOW *window, bool backward) {
    VECTOR best = (VECTOR){0} + LOWEST;
    INDICES winners = (INDICES){0} + (INDEX)window->elements.first;
    for (int64_t i = 0; i < window->elements.rows; i++) {
        for (int64_t j = 0; j < window->elements.columns; j++) {
            const VECTOR next = TYPED(read)(window, i, j);
            const INDICES wins = BEATS(next, best);
            best = (VECTOR)CHOOSE(wins, (INDICES)next, (INDICES)best);
            winners = CHOOSE(wins, (INDEX)grid_at(window->elements, i, j), winners);
        }
    }
    if (!backward) {
        TYPED(write)(window, best);
    } else if (window->elements.rows && window->elements.columns) {
        const T *grad = (const T *)window->images.grad + window->index;
        T *result = window->images.result;
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
            if (lane < window->images.count)
                result[lane * window->size + winners[lane]] += grad[lane * window->windows];
        }
    }
}

ALWAYS_INLINE void TYPED(average)(const WINDOW *window, int64_t divisor) {
    VECTOR total = {0};
    for (int64_t i = 0; i < window->elements.rows; i++) {
        VECTOR part = {0};
        for (int64_t j = 0; j < window->elements.columns; j++)
            part += TYPED(read)(window, i, j);
        total += part;
    }
    if (divisor == -1) /* dividing the least integer by it would trap */
        TYPED(write)(window, -total);
    else
        TYPED(write)(window, total / (T)divisor);
}

ALWAYS_INLINE void TYPED(average_backward)(const WINDOW *window, int64_t divisor) {
    for (int lane = 0; lane < window->images.count; lane++) {
        const T share = ((const T *)window->images.grad)[lane * window->windows + window->index] / (T)divisor;
        for (int64_t i = 0; i < window->elements.rows; i++) {
            for (int64_t j = 0; j < window->elements.columns; j++)
                ((T *)window->images.result)[lane * window->size + grid_at(window->elements, i, j)] += share;
        }
    }
}

/* The windows of `is_halving`, four at a time along a row; the last four may overlap those before. */
ALWAYS_INLINE void TYPED(halve_row)(T *result, const T *x, const T *grad, window_axis across, bool backward) {
    typedef T four __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T)), may_alias));
    typedef INDEX bits __attribute__((vector_size(4 * sizeof(T))));
    for (int64_t done = 0; done < across.count; done += 4) {
        const int64_t at = done + 4 < across.count ? done : across.count - 4;
        four best[2];
        bits right[2];
        UNROLLED for (int row = 0; row < 2; row++) {
            const four *pair = (const four *)(x + row * across.size + 2 * at), a = pair[0], b = pair[1];
            const four even = {a[0], a[2], b[0], b[2]}, odd = {a[1], a[3], b[1], b[3]};
            right[row] = BEATS(odd, even);
            best[row] = (four)CHOOSE(right[row], (bits)odd, (bits)even);
        }
        const bits lower = BEATS(best[1], best[0]);
        if (!backward) {
            *(four *)(result + at) = (four)CHOOSE(lower, (bits)best[1], (bits)best[0]);
            continue;
        }
        const bits shares = (bits) * (const four *)(grad + at);
        UNROLLED for (int row = 0; row < 2; row++) {
            const bits share = shares & (row ? lower : ~lower);
            const four even = (four)(share & ~right[row]), odd = (four)(share & right[row]);
            four *pair = (four *)(result + row * across.size + 2 * at);
            pair[0] = (four){even[0], odd[0], even[1], odd[1]};
            pair[1] = (four){even[2], odd[2], even[3], odd[3]};
        }
    }
}

ALWAYS_INLINE void TYPED(halve)(pool_images images, window_axis down, window_axis across, bool backward) {
    for (int64_t image = 0; image < images.count; image++) {
        for (int64_t row = 0; row < down.count; row++) {
            const int64_t in = (image * down.size + 2 * row) * across.size,
                          out = (image * down.count + row) * across.count;
            const T *x = (const T *)images.x + in, *grad = backward ? (const T *)images.grad + out : NULL;
            TYPED(halve_row)((T *)images.result + (backward ? in : out), x, grad, across, backward);
        }
    }
}

/* `id` is a constant. */
ALWAYS_INLINE void TYPED(pool)(pool_id id, pool_images images, const pooling_geometry *given) {
    const pooling_geometry shape = *given;
    if ((id == POOL_MAX || id == POOL_MAX_BACKWARD) && is_halving(shape.down) && is_halving(shape.across)) {
        TYPED(halve)(images, shape.down, shape.across, id == POOL_MAX_BACKWARD);
        return;
    }
    WINDOW window = {images, .size = shape.down.size * shape.across.size,
                     .windows = shape.down.count * shape.across.count};
    UNROLLED for (int lane = 0; lane < WIDTH; lane++) window.x[lane] =
        images.x && lane < images.count ? (const T *)images.x + lane * window.size : images.x;
    for (int64_t row = 0; row < shape.down.count; row++) {
        for (int64_t column = 0; column < shape.across.count; column++, window.index++) {
            window.elements = grid_of(&shape, row, column);
            if (id == POOL_AVERAGE)
                TYPED(average)(&window, pooling_divisor(&shape, row, column));
            else if (id == POOL_AVERAGE_BACKWARD)
                TYPED(average_backward)(&window, pooling_divisor(&shape, row, column));
            else
                TYPED(max)(&window, id == POOL_MAX_BACKWARD);
        }
    }
}

#define POOL_LOOP(id)                                                                                        \
    static void TYPED(id)(pool_images images, const pooling_geometry *shape) {                               \
        TYPED(pool)(id, images, shape);                                                                      \
    }

POOL_LOOP(POOL_MAX)
POOL_LOOP(POOL_MAX_BACKWARD)
POOL_LOOP(POOL_AVERAGE)
POOL_LOOP(POOL_AVERAGE_BACKWARD)

static const pool_loops TYPED(all) = {
    WIDTH, {TYPED(POOL_MAX), TYPED(POOL_MAX_BACKWARD), TYPED(POOL_AVERAGE), TYPED(POOL_AVERAGE_BACKWARD)}};

#undef POOL_LOOP
#undef WINDOW
#undef INDICES
#undef LOWEST
#undef INDEX
#undef T
