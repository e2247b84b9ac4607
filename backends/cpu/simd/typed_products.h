/* The matrix product for one type T. */

#include "typed_vector.h"

#define PANEL (2 * WIDTH)
#define AT(m, row, column) ((T *)(m).data + (row) * (m).row_stride + (column) * (m).column_stride)
#define FROM(m, row, column) ((matrix){(char *)AT(m, row, column), (m).row_stride, (m).column_stride})

/* `rows` rows of the result, from `depth` rows of a panel of b. */
ALWAYS_INLINE void TYPED(tile)(int rows, matrix c, matrix a, matrix b, int64_t depth, bool add) {
    VECTOR low[TILE_ROWS], high[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) {
        low[r] = high[r] = (VECTOR){0};
    }
    for (int64_t i = 0; i < depth; i++) {
        const VECTOR *row = (const VECTOR *)AT(b, i, 0), left = row[0], right = row[1];
        UNROLLED for (int r = 0; r < rows; r++) {
            low[r] += *AT(a, r, i) * left;
            high[r] += *AT(a, r, i) * right;
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        VECTOR *out = (VECTOR *)AT(c, r, 0);
        if (add) {
            low[r] += out[0];
            high[r] += out[1];
        }
        out[0] = low[r];
        out[1] = high[r];
    }
}

/* Inlined, its sums would not all get registers. */
__attribute__((noinline)) static void TYPED(full_tile)(const matrix *c, const matrix *a, const matrix *b,
                                                       int64_t depth, bool add) {
    TYPED(tile)(TILE_ROWS, *c, *a, *b, depth, add);
}

/* As many of the `m` rows as suit a tile. Gives how many. */
ALWAYS_INLINE int TYPED(first_rows)(int64_t m, matrix c, matrix a, matrix b, int64_t depth, bool add) {
    int rows = m >= TILE_ROWS ? TILE_ROWS : m >= 4 ? 4 : m >= 2 ? 2 : 1;
    if (rows == TILE_ROWS)
        TYPED(full_tile)(&c, &a, &b, depth, add);
    else if (rows == 4)
        TYPED(tile)(4, c, a, b, depth, add);
    else if (rows == 2)
        TYPED(tile)(2, c, a, b, depth, add);
    else
        TYPED(tile)(1, c, a, b, depth, add);
    return rows;
}

/* Packs WIDTH rows of half a panel whose columns are contiguous. Moving a square matrix's even elements
 * before its odd ones, once for each halving of its width, transposes it. */
__attribute__((noinline)) static void TYPED(pack_turned)(VECTOR *packed, matrix b) {
    VECTOR steps[2][WIDTH];
    int last = 0;
    UNROLLED for (int j = 0; j < WIDTH; j++) {
        steps[0][j] = *(const VECTOR *)AT(b, 0, j);
    }
    UNROLLED for (int width = WIDTH; width > 1; width /= 2, last = !last) {
        UNROLLED for (int64_t i = 0; i < WIDTH / 2; i++) {
            steps[!last][i] = EVERY_OTHER(steps[last][2 * i], steps[last][2 * i + 1], 0);
            steps[!last][WIDTH / 2 + i] = EVERY_OTHER(steps[last][2 * i], steps[last][2 * i + 1], 1);
        }
    }
    UNROLLED for (int64_t i = 0; i < WIDTH; i++) {
        packed[2 * i] = steps[last][i];
    }
}

/* Gives the panel at the start of b, with zeros past `n` columns. It is copied if it has gaps, or if several
 * tiles share it: in place, its rows may drive each other out of the cache. Meanwhile as many elements are
 * fetched from `next`. */
ALWAYS_INLINE matrix TYPED(panel)(matrix b, int64_t n, int64_t k, bool shared, VECTOR (*packed)[2],
                                  const T *next) {
    if (n < PANEL || b.column_stride != 1) {
        int64_t i = 0;
        for (int half = 0; n == PANEL && b.row_stride == 1 && half < 2; half++) {
            for (i = 0; i + WIDTH <= k; i += WIDTH)
                TYPED(pack_turned)(&packed[i][half], FROM(b, i, half * WIDTH));
        }
        for (; i < k; i++) {
            packed[i][0] = packed[i][1] = (VECTOR){0};
            for (int64_t j = 0; j < n; j++)
                ((T *)packed)[i * PANEL + j] = *AT(b, i, j);
        }
    } else if (shared && b.row_stride != PANEL) {
        for (int64_t i = 0; i < k; i++) {
            packed[i][0] = *(const VECTOR *)AT(b, i, 0);
            packed[i][1] = *(const VECTOR *)AT(b, i, WIDTH);
            for (int64_t j = 0; next && j < PANEL; j += CACHE_LINE / sizeof(T))
                __builtin_prefetch(next + i * PANEL + j);
        }
    } else {
        return b;
    }
    return (matrix){(char *)packed, PANEL, 1};
}

/* Fetches as much of a panel as its rows from `first` to `last` hold. */
static void TYPED(fetch)(matrix b, int64_t first, int64_t last) {
    for (int64_t i = first; i < last; i++) {
        for (int64_t half = 0; half < 2; half++)
            __builtin_prefetch(b.column_stride == 1 ? AT(b, i, half * WIDTH + WIDTH - 1)
                                                    : AT(b, i - i % WIDTH, half * WIDTH + i % WIDTH),
                               0, 2);
    }
}

/* k is at most DEPTH. With each panel, one of the `ahead` rows of b that follow is fetched. */
static void TYPED(by_panels)(matrix c, matrix a, matrix b, int64_t m, int64_t n, int64_t k, bool add,
                             int64_t ahead) {
    _Alignas(CACHE_LINE) VECTOR packed[DEPTH][2];
    _Alignas(CACHE_LINE) T narrow[TILE_ROWS][PANEL]; /* a tile of which only some columns count */
    for (int64_t i = 0, left = 0; left < n; i++, left += PANEL) {
        int64_t columns = smaller(PANEL, n - left);
        const T *next = i < ahead ? AT(b, k + i, 0) : NULL;
        matrix panel = TYPED(panel)(FROM(b, 0, left), columns, k, m > TILE_ROWS, packed, next);
        /* Each tile fetches its share of the next panel. */
        int64_t share = FETCHES && m > FEW_ROWS && left + PANEL < n ? divide_up(k * TILE_ROWS, m) : 0;
        for (int64_t top = 0, rows, fetched = 0; top < m; top += rows, fetched += share) {
            if (share)
                TYPED(fetch)(FROM(b, 0, left + PANEL), fetched, smaller(fetched + share, k));
            bool whole = columns == PANEL;
            matrix out = FROM(c, top, left), into = whole ? out : (matrix){(char *)narrow, PANEL, 1};
            for (int r = 0; FETCHES && whole && top + TILE_ROWS <= m && r < TILE_ROWS; r++) {
                __builtin_prefetch(AT(out, r, 0));
                __builtin_prefetch(AT(out, r, WIDTH));
                __builtin_prefetch(AT(out, r, PANEL - 1));
            }
            rows = TYPED(first_rows)(m - top, into, FROM(a, top, 0), panel, k, add && whole);
            for (int64_t j = 0; !whole && j < columns; j++) {
                for (int64_t r = 0; r < rows; r++)
                    *AT(out, r, j) = add ? *AT(out, r, j) + narrow[r][j] : narrow[r][j];
            }
        }
    }
}

/* The dot products of `rows` rows of a with DOT_COLUMNS columns of b, of which `columns` are stored. */
ALWAYS_INLINE void TYPED(dots)(int rows, matrix c, const T *a, int64_t a_stride, const T *const *b,
                               int64_t depth, int columns, bool add) {
    VECTOR sums[DOT_ROWS][DOT_COLUMNS];
    UNROLLED for (int i = 0; i < rows * DOT_COLUMNS; i++) {
        sums[i / DOT_COLUMNS][i % DOT_COLUMNS] = (VECTOR){0};
    }
    DOTS_UNROLLED for (int64_t i = 0; i < depth; i += WIDTH) {
        UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) {
            VECTOR right = *(const VECTOR *)(b[j] + i);
            UNROLLED for (int r = 0; r < rows; r++) {
                sums[r][j] += *(const VECTOR *)(a + r * a_stride + i) * right;
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        VECTOR low = ADD_PAIRS(sums[r][0], sums[r][1]), high = ADD_PAIRS(sums[r][2], sums[r][3]);
        VECTOR totals = low;
        if (WIDTH > 2)
            totals = ADD_PAIRS(low, high);
        UNROLLED for (int64_t width = WIDTH; width > DOT_COLUMNS; width /= 2) {
            totals = ADD_PAIRS(totals, totals);
        }
        UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) {
            T total = j < WIDTH ? totals[j % WIDTH] : high[j % WIDTH];
            if (j < columns)
                *AT(c, r, j) = add ? *AT(c, r, j) + total : total;
        }
    }
}

/* For a with contiguous rows and b with contiguous columns, of whole vectors. The columns taken together lie
 * far apart, as streams. */
static void TYPED(by_dots)(matrix c, matrix a, matrix b, int64_t m, int64_t n, int64_t k, bool add) {
    int64_t gap = divide_up(n, DOT_COLUMNS);
    for (int64_t first = 0; first < gap; first++) {
        const T *right[DOT_COLUMNS];
        int columns = 0;
        for (int j = 0; j < DOT_COLUMNS; j++) {
            columns += first + j * gap < n;
            right[j] = AT(b, 0, first + (columns - 1) * gap);
        }
        for (int64_t row = 0; row < m; row += DOT_ROWS) {
            matrix out = {(char *)AT(c, row, first), c.row_stride, gap};
            if (m - row >= DOT_ROWS)
                TYPED(dots)(DOT_ROWS, out, AT(a, row, 0), a.row_stride, right, k, columns, add);
            else if (m - row == 2)
                TYPED(dots)(2, out, AT(a, row, 0), a.row_stride, right, k, columns, add);
            else
                TYPED(dots)(1, out, AT(a, row, 0), a.row_stride, right, k, columns, add);
        }
    }
}

/* For STREAMS contiguous rows of b, of whole vectors. A processor fetches ahead by the stride of each load
 * instruction, so each stream has its own. A tile's one load for all rows may be half as fast. */
static void TYPED(by_streams)(matrix c, matrix a, matrix b, int64_t m, int64_t n, bool add) {
    for (int64_t j = 0; j < n; j += WIDTH) {
        VECTOR right[STREAMS];
        UNROLLED for (int i = 0; i < STREAMS; i++) {
            right[i] = *(const VECTOR *)(AT(b, i, 0) + j);
        }
        for (int64_t r = 0; r < m; r++) {
            VECTOR sum = {0}, *out = (VECTOR *)(AT(c, r, 0) + j);
            UNROLLED for (int i = 0; i < STREAMS; i++) {
                sum += *AT(a, r, i) * right[i];
            }
            if (add)
                sum += *out;
            *out = sum;
        }
    }
}

/* Each pass takes `depth` rows of b that lie far apart, as streams, and the next pass takes those that follow
 * them. */
static void TYPED(by_passes)(matrix c, matrix a, matrix b, int64_t m, int64_t n, int64_t k, bool add,
                             int64_t depth) {
    int64_t passes = divide_up(k, depth);
    for (int64_t i = 0; i < passes; i++) {
        matrix left = {(char *)AT(a, 0, i), a.row_stride, a.column_stride * passes};
        matrix right = {(char *)AT(b, i, 0), b.row_stride * passes, b.column_stride};
        int64_t rows = divide_up(k - i, passes);
        int64_t done = depth == STREAMS && rows == STREAMS ? n - n % WIDTH : 0;
        TYPED(by_streams)(c, left, right, m, done, add || i > 0);
        TYPED(by_panels)(FROM(c, 0, done), left, FROM(right, 0, done), m, n - done, rows, add || i > 0, 0);
    }
}

/* With more rows than a tile's, shallow passes would spend their time loading and storing the result. So b is
 * taken in deeper blocks, with as many rows as panels, and each is fetched while the one before it is used.
 */
static void TYPED(by_blocks)(matrix c, matrix a, matrix b, int64_t m, int64_t n, int64_t k, bool add) {
    int64_t panels = divide_up(n, divide_up(n, BLOCK_DEPTH * PANEL) * PANEL);
    int64_t step = panels < BLOCK_DEPTH / 3 ? BLOCK_DEPTH : panels;
    for (int64_t left = 0; left < n; left += panels * PANEL) {
        for (int64_t top = 0; top < k; top += step) {
            matrix out = FROM(c, 0, left), part = FROM(a, 0, top), block = FROM(b, top, left);
            int64_t width = smaller(panels * PANEL, n - left), depth = smaller(step, k - top);
            TYPED(by_panels)(out, part, block, m, width, depth, add || top > 0, k - top - depth);
        }
    }
}

/* A column times a contiguous row. Storing the result is nearly all the work, so it goes in memory's order.
 */
static void TYPED(outer)(matrix c, matrix a, const T *row, int64_t m, int64_t n, bool add) {
    for (int64_t r = 0; r < m; r++) {
        T factor = *AT(a, r, 0), *out = AT(c, r, 0);
#pragma omp simd
        for (int64_t j = 0; j < n; j++)
            out[j] = (add ? out[j] : 0) + factor * row[j];
    }
}

/* For lockstep: each result is summed in one order, whatever the level, the strides and the other sizes. */
static inline void TYPED(in_order)(matrix c, matrix a, matrix b, int64_t m, int64_t n, int64_t k, bool add) {
    for (int64_t i = 0; i < k; i += DEPTH)
        TYPED(by_panels)(c, FROM(a, 0, i), FROM(b, i, 0), m, n, smaller(DEPTH, k - i), add || i > 0, 0);
}

/* For the matrices of geometry, which would fill little of a tile. It sums in a tile's order. */
ALWAYS_INLINE void TYPED(by_elements)(matrix c, matrix a, matrix b, int64_t m, int64_t n, int64_t k,
                                      bool add) {
#pragma GCC unroll 1
    for (int64_t r = 0; r < m; r++) {
#pragma GCC unroll 1
        for (int64_t j = 0; j < n; j++) {
            T sum = 0;
            UNROLLED for (int i = 0; i < TINY_SIDE; i++) {
                if (i < k)
                    sum += *AT(a, r, i) * *AT(b, i, j);
            }
            *AT(c, r, j) = add ? *AT(c, r, j) + sum : sum;
        }
    }
}

static inline void TYPED(multiply)(matrix c, matrix a, matrix b, int64_t m, int64_t n, int64_t k, bool add) {
    if (IS_FOR_SPEED && m <= TINY_SIDE && n <= TINY_SIDE && k <= TINY_SIDE) {
        TYPED(by_elements)(c, a, b, m, n, k, add);
        return;
    }
    bool from_memory = m <= FEW_ROWS && b.column_stride == 1 && k * n > CACHED_BYTES / (int64_t)sizeof(T);
    /* A dot product ends with a sum across its vector, which costs more than packing b if it is short. */
    bool suits_dots = n <= DOT_COLUMNS || (m <= FEW_ROWS && (m <= TILE_ROWS || n < PANEL || k > 4 * WIDTH));
    if (suits_dots && k >= WIDTH && a.column_stride == 1 && b.row_stride == 1) {
        int64_t whole = k - k % WIDTH;
        for (int64_t i = 0; i < whole; i += DOT_DEPTH) {
            int64_t depth = smaller(DOT_DEPTH, whole - i);
            TYPED(by_dots)(c, FROM(a, 0, i), FROM(b, i, 0), m, n, depth, add || i > 0);
        }
        if (whole < k)
            TYPED(by_panels)(c, FROM(a, 0, whole), FROM(b, whole, 0), m, n, k - whole, true, 0);
    } else if (k == 1 && b.column_stride == 1) {
        TYPED(outer)(c, a, AT(b, 0, 0), m, n, add);
    } else if (from_memory && m > TILE_ROWS) {
        TYPED(by_blocks)(c, a, b, m, n, k, add);
    } else if (m > TILE_ROWS) {
        int64_t depth = divide_up(divide_up(k, divide_up(k, DEPTH)), WIDTH) * WIDTH;
        for (int64_t i = 0; i < k; i += depth)
            TYPED(by_panels)(c, FROM(a, 0, i), FROM(b, i, 0), m, n, smaller(depth, k - i), add || i > 0, 0);
    } else {
        TYPED(by_passes)(c, a, b, m, n, k, add, from_memory ? STREAMS : DEPTH);
    }
}

#undef T
#undef WIDTH
#undef VECTOR
#undef PANEL
#undef AT
#undef FROM
