/* Attention of 16-bit floats that never stores its scores. */
#ifndef MOTH_FLASH_CUH
#define MOTH_FLASH_CUH

#include "cuda/runtime/job.cuh"

/* Both are for a call of attention, or of attention_backward, that has at least one score. */
bool flash_suits(const job &on, bool is_backward);
moth_status flash_attend(const job &on, bool is_backward);

#endif
