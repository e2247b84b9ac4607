/* Direct convolution of float32 where each group has one input channel. */
#ifndef MOTH_DEPTHWISE_H
#define MOTH_DEPTHWISE_H

#include "common/window.h"

bool depthwise_suits(const convolution_geometry *shape);

/* All are contiguous, and not empty. */
moth_status depthwise_run(moth_call *call, const convolution_geometry *shape, const float *x,
                          const float *weight, const float *bias, float *out);

#endif
