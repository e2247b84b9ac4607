/* Convolution by cuDNN 9, where that is installed. It is too large to require, or to load before it is
 * needed. */
#ifndef MOTH_CUDNN_CUH
#define MOTH_CUDNN_CUH

#include "common/window.h"
#include "job.cuh"

enum convolution_part { OUTPUTS, INPUTS, WEIGHTS };

/* Writes one of three contiguous float tensors that are not empty, from the other two; with `accumulate` it
 * adds to it. For the inputs or the weights, that is their gradient. Leaves `*is_done` false if cuDNN cannot
 * do it.
 */
moth_status try_cudnn(const job &on, const convolution_geometry &shape,
                      const moth_tensor *const (&tensors)[3], convolution_part written, bool accumulate,
                      bool *is_done);

/* Whether try_cudnn has a chance. */
bool cudnn_is_available();

#endif
