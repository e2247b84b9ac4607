/* A sparse tensor taken apart, and what the ops do with its parts. */
#ifndef MOTH_SPARSE_COO_H
#define MOTH_SPARSE_COO_H

#include "steps.h"

/* Both tensors are contiguous. Scripts never get at `indices`, so those stay in range, and tensors may share
 * them. */
typedef struct coo {
    moth_tensor *indices; /* int64, from 1: a row for each dimension, and a column for each value */
    moth_tensor *values;
    bool coalesced; /* the columns are distinct, and in the order of a strided tensor's elements */
    int ndim;
    int64_t shape[MOTH_MAX_DIMS];
} coo;

bool is_sparse(const moth_value *value);

/* Lends the parts of a sparse tensor. */
coo coo_of(const moth_tensor *x);

/* Ends the steps, with a sparse tensor of these parts as the result of their call. */
moth_status coo_return(steps *work, coo parts);

/* Adds up the duplicates. */
coo coo_coalesce(steps *work, coo parts);
/* The duplicates add up in the dtype that they had. */
coo coo_convert(steps *work, coo parts, moth_dtype dtype);
moth_tensor *coo_to_dense(steps *work, coo parts);

/* The elements of a strided tensor that broadcasts to the shape, at the indices. */
moth_tensor *coo_gather(steps *work, coo parts, moth_tensor *dense);

/* Makes the indices distinct and in order. Gives, for each of the former columns, the one that it has become.
 */
moth_tensor *coo_merge(steps *work, coo *parts);
/* `count` sums, each of the values whose slot it is. */
moth_tensor *sum_by_slot(steps *work, moth_tensor *values, moth_tensor *slots, int64_t count);

#define HANDLER(op, function)                                                                                \
    { op, function, .source = MOTH_SOURCE }

/* Each list ends with an empty row. The first is for the backend of the device, and the others for the sparse
 * one. */
extern const moth_kernel_options sparse_makers[], sparse_conversions[], sparse_arithmetic[];
extern const moth_kernel_options sparse_matmul;

#endif
