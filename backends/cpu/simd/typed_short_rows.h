/* Softmax along short rows, for one type T. A loop for each row would spend its time starting and ending. So
 * a row is folded and filled in whole vectors, in a block with room for one after its last row, and what is
 * done to each element is one loop over all the rows. */

typedef struct TYPED(block) {
    _Alignas(CACHE_LINE) T at[BLOCK_OF_ROWS + WIDTH];
} TYPED(block);

/* Follows `count` elements with ones. Gives the count in whole vectors, which spares a loop its scalar tail.
 */
static inline int64_t TYPED(pad_block)(T *block, int64_t count) {
    *(VECTOR *)(block + count) = (VECTOR){0} + 1;
    return divide_up(count, WIDTH) * WIDTH;
}

/* Rows that fold_rows may read: where they lie, or in `block` if they are shorter than a vector. */
static inline const T *TYPED(foldable)(const T *x, T *block, int64_t rows, int64_t length) {
    if (length >= WIDTH)
        return x;
    TYPED(pad_block)(memcpy(block, x, (size_t)(rows * length) * sizeof(T)), rows * length);
    return block;
}

ALWAYS_INLINE VECTOR TYPED(greater_lanes)(VECTOR a, VECTOR b) {
    __auto_type wins = a > b;
    return (VECTOR)((wins & (__typeof__(wins))a) | (~wins & (__typeof__(wins))b));
}

ALWAYS_INLINE T TYPED(largest_lane)(VECTOR x) {
    T lanes[WIDTH];
    *(VECTOR *)lanes = x;
    UNROLLED for (int half = WIDTH / 2; half > 0; half /= 2) {
        FOR_EACH(half) lanes[i] = GREATER(lanes[i], lanes[i + half]);
    }
    return lanes[0];
}

/* The sum of each row, or its largest element. */
ALWAYS_INLINE void TYPED(fold_rows)(T *folds, const T *block, int64_t rows, int64_t length, bool largest) {
    /* A row's last vector overlaps the one before it, or else the next row. Only its `own` lanes count. */
    const int64_t whole = (length - 1) / WIDTH * WIDTH, last = length > WIDTH ? length - WIDTH : 0;
    VECTOR places;
    for (int i = 0; i < WIDTH; i++)
        places[i] = (T)(last + i);
    const __auto_type own = (places >= (T)whole) & (places < (T)length);
    const __auto_type others = ~own & (__typeof__(own))((VECTOR){0} - (T)(largest ? INFINITY : 0));
    for (int64_t row = 0; row < rows; row++, block += length) {
        VECTOR fold = (VECTOR)((own & (__typeof__(own))*(const VECTOR *)(block + last)) | others);
        for (int64_t i = 0; i < whole; i += WIDTH) {
            const VECTOR next = *(const VECTOR *)(block + i);
            if (largest)
                fold = TYPED(greater_lanes)(next, fold);
            else
                fold += next;
        }
        folds[row] = largest ? TYPED(largest_lane)(fold) : TYPED(sum_lanes)(fold);
    }
}

/* Fills each row with its value. What a row writes past its end, the next one overwrites. */
static inline void TYPED(spread_rows)(T *block, const T *values, int64_t rows, int64_t length) {
    for (int64_t row = 0; row < rows; row++) {
        const VECTOR value = values[row] - (VECTOR){0};
        *(VECTOR *)(block + row * length) = value;
        for (int64_t i = WIDTH; i < length; i += WIDTH)
            *(VECTOR *)(block + row * length + i) = value;
    }
}

static void TYPED(softmax_short)(void *output, log_sum *sums, const void *input, int64_t rows, int64_t length,
                                 bool is_log) {
    TYPED(block) shifted, other, largest, total;
    const T *x = input;
    const int64_t count = rows * length;
    TYPED(fold_rows)(largest.at, TYPED(foldable)(x, other.at, rows, length), rows, length, true);
    TYPED(spread_rows)(shifted.at, largest.at, rows, length);
    FOR_EACH(count) shifted.at[i] = x[i] - shifted.at[i];
    const int64_t padded = TYPED(pad_block)(shifted.at, count);
    FOR_EACH(padded) other.at[i] = TYPED(decay)(shifted.at[i]);
    TYPED(pad_block)(other.at, count);
    TYPED(fold_rows)(total.at, other.at, rows, length, false);
    const int64_t padded_rows = TYPED(pad_block)(total.at, rows);
    if (!is_log) {
        FOR_EACH(padded_rows) total.at[i] = 1 / total.at[i];
        TYPED(spread_rows)(shifted.at, total.at, rows, length);
        FOR_EACH(count)((T *)output)[i] = other.at[i] * shifted.at[i];
        return;
    }
    FOR_EACH(padded_rows) total.at[i] = log(total.at[i]);
    if (sums) {
        FOR_EACH(rows) sums[i] = (log_sum){largest.at[i], total.at[i]};
        return;
    }
    TYPED(spread_rows)(other.at, total.at, rows, length);
    FOR_EACH(count)((T *)output)[i] = shifted.at[i] - other.at[i];
}

static void TYPED(softmax_short_backward)(void *result, const void *gradient, const void *output,
                                          int64_t rows, int64_t length, bool is_log) {
    TYPED(block) other, total;
    const T *grad = gradient, *out = output;
    const int64_t count = rows * length;
    if (!is_log) {
        FOR_EACH(count) other.at[i] = grad[i] * out[i];
        TYPED(pad_block)(other.at, count);
    }
    TYPED(fold_rows)
    (total.at, is_log ? TYPED(foldable)(grad, other.at, rows, length) : other.at, rows, length, false);
    TYPED(spread_rows)(other.at, total.at, rows, length);
    if (is_log)
        FOR_EACH(count)((T *)result)[i] = grad[i] - exp(out[i]) * other.at[i];
    else
        FOR_EACH(count)((T *)result)[i] = (grad[i] - other.at[i]) * out[i];
}
