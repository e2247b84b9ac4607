/* The backends sparse_cpu and sparse_cuda, whose tensors list their elements by coordinates. */
#ifndef MOTH_SPARSE_H
#define MOTH_SPARSE_H

#include "moth.h"

/* After the backends of their devices. */
moth_status sparse_add_backends(moth_context *context);

#endif
