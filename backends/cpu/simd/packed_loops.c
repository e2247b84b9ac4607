/* The products by a packed right side, for one SIMD level. Like BLAS, they use FMA where there is one. */
#ifdef __clang__
#pragma clang fp contract(on)
#else
#pragma GCC optimize("fp-contract=fast")
#endif

#include "packed_loops.h"

#include "simd.h"

#define T float
#include "typed_vector.h"

/* A panel is two vectors wide. A single row takes GROUP panels at once, to have enough sums under way. */
enum { TILE_ROWS = VECTOR_BYTES == 64 ? 8 : 6, GROUP = 4 };

typedef struct operands {
    float *c;
    const float *a;
    const VECTOR *b;
    int64_t c_stride, a_stride, k;
    bool accumulate;
} operands;

/* `rows` and `panels` are constants. */
ALWAYS_INLINE void tile(const operands *job, int64_t row, int64_t panel, int rows, int panels) {
    VECTOR sums[TILE_ROWS][2 * GROUP];
    const float *a = job->a + row * job->a_stride;
    const VECTOR *b = job->b + 2 * panel * job->k;
    UNROLLED for (int i = 0; i < rows * 2 * panels; i++) {
        sums[i % rows][i / rows] = (VECTOR){0};
    }
    for (int64_t i = 0; i < job->k; i++) {
        UNROLLED for (int v = 0; v < 2 * panels; v++) {
            VECTOR right = b[2 * (v / 2 * job->k + i) + v % 2];
            UNROLLED for (int r = 0; r < rows; r++) {
                sums[r][v] += a[r * job->a_stride + i] * right;
            }
        }
    }
    UNROLLED for (int i = 0; i < rows * 2 * panels; i++) {
        VECTOR *out = (VECTOR *)(job->c + (row + i % rows) * job->c_stride) + 2 * panel + i / rows;
        if (job->accumulate)
            sums[i % rows][i / rows] += *out;
        *out = sums[i % rows][i / rows];
    }
}

#define TILE(name, rows, panels)                                                                             \
    __attribute__((noinline)) static void name(const operands *job, int64_t row, int64_t panel) {            \
        tile(job, row, panel, rows, panels);                                                                 \
    }

TILE(full_tile, TILE_ROWS, 1)
TILE(four_rows, 4, 1)
TILE(two_rows, 2, 1)
TILE(one_row, 1, 1)
TILE(one_wide_row, 1, GROUP)

static void multiply(matrix c, matrix a, const float *b, int64_t m, int64_t panels, int64_t k,
                     bool accumulate) {
    const operands job = {(float *)c.data, (float *)a.data, (const VECTOR *)b, c.row_stride, a.row_stride, k,
                          accumulate};
    int64_t panel = 0;
    for (; m == 1 && panel + GROUP <= panels; panel += GROUP)
        one_wide_row(&job, 0, panel);
    for (; panel < panels; panel++) {
        int64_t row = 0;
        for (; row + TILE_ROWS <= m; row += TILE_ROWS)
            full_tile(&job, row, panel);
        for (; row + 4 <= m; row += 4)
            four_rows(&job, row, panel);
        for (; row + 2 <= m; row += 2)
            two_rows(&job, row, panel);
        if (row < m)
            one_row(&job, row, panel);
    }
}

const packed_loops THIS_LEVEL(packed) = {2 * WIDTH, multiply};
