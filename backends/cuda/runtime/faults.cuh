/* Bad elements, such as an index out of range, which only a kernel can see.
 *
 * Waiting for each check would leave the GPU idle, so the next wait reports the first fault since the last
 * one. A launch carries all that its error will say, and the thread that finds the fault copies that to the
 * host. There is room for one fault, so once several contexts have used a GPU, its checks wait. */
#ifndef MOTH_FAULTS_CUH
#define MOTH_FAULTS_CUH

#include "moth.h"

#include <cuda_runtime.h>

enum fault_kind { NO_FAULT, BAD_INDEX, BAD_CLASS, ZERO_DIVISOR };

struct fault_report {
    fault_kind kind;
    int dim;
    int64_t size, value;
    const moth_context *context;
    char origin[104]; /* the op's line and name; empty if the op waits */
};

/* In the GPU's memory. */
struct fault_flags {
    unsigned long long round; /* the last in which a fault was found; a round ends when that is reported */
    uint64_t call;            /* the last that had one */
};

/* Lets a call's later kernels know what its check has found. */
struct verdict {
    fault_flags *flags;
    uint64_t call;

    __device__ bool has_failed() const {
        return flags->call == call;
    }
};

struct element_check : verdict {
    unsigned long long round;
    fault_report *mail, report;

    __device__ void raise(int64_t value) const {
        flags->call = call;
        if (atomicExch(&flags->round, round) != round) {
            *mail = report;
            mail->value = value;
        }
    }
};

class fault_log {
  public:
    /* `host_memory` is mapped for the GPU. */
    cudaError_t open(fault_report *host_memory);

    void note_user(const moth_context *context) {
        has_several_users |= user && user != context;
        user = context;
    }

    bool is_shared() const {
        return has_several_users;
    }

    element_check start_check(const moth_call *call, fault_kind kind, int64_t size, bool waits);

    /* After a wait, gives NULL or the message of a fault, which lasts until this thread's next call. The
     * waiter is NULL if it is not known. */
    const char *take(const moth_context *waiter);

  private:
    fault_flags *flags = nullptr;
    fault_report *mail = nullptr;
    unsigned long long round = 1;
    uint64_t calls = 0;
    const moth_context *user = nullptr;
    bool has_several_users = false;
    fault_report untold = {}; /* a fault that another context took, kept for the one that caused it */
};

#endif
