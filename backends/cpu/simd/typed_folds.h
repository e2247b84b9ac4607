/* The reductions for one type T, whose totals are WIDE. IS_FLOAT is defined if T is a float. */

/* Eight floats are added in their own type, as a tree: widening each would take longer than reading it. */
#ifdef IS_FLOAT
#define PART T
#else
#define PART WIDE
#endif
#define LANE WIDE
#define NAME sum
#define FOLD(total, x) ((total) + (x))
#include "typed_fold.h"

#define PART WIDE
#define LANE WIDE
#define NAME prod
#define FOLD(total, x) ((total) * (x))
#include "typed_fold.h"

#define PART T
#define LANE T
#define NAME max
#define FOLD(total, x) WITH_NAN_OF(x, (x) > (total) ? (x) : (total))
#include "typed_fold.h"

#define PART T
#define LANE T
#define NAME min
#define FOLD(total, x) WITH_NAN_OF(x, (x) < (total) ? (x) : (total))
#include "typed_fold.h"

#define PART T
#define LANE T
#define NAME any
#define FOLD(total, x) ((x) != 0 ? 1 : (total))
#include "typed_fold.h"

#define PART T
#define LANE T
#define NAME all
#define FOLD(total, x) ((x) == 0 ? 0 : (total))
#include "typed_fold.h"

#define FOLDS(direction)                                                                                     \
    {                                                                                                        \
        [FOLD_SUM] = TYPED(sum_##direction), [FOLD_PROD] = TYPED(prod_##direction),                          \
        [FOLD_MAX] = TYPED(max_##direction), [FOLD_MIN] = TYPED(min_##direction),                            \
        [FOLD_ANY] = TYPED(any_##direction), [FOLD_ALL] = TYPED(all_##direction),                            \
    }

static const typed_folds TYPED(all) = {FOLDS(rows), FOLDS(columns)};

#undef T
#undef WIDE
#undef IS_FLOAT
