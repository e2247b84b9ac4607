/* A host's allocator that checks what it is asked and given, and refuses on request. */
#ifndef MOTH_TESTS_ALLOCATOR_H
#define MOTH_TESTS_ALLOCATOR_H

#include "support.h"

#include <stdatomic.h>
#include <stdlib.h>

typedef struct ledger {
    _Atomic int64_t requests, bytes, faults;
    int64_t refused; /* the number of the request that fails, from 1 */
    bool exhausted;  /* all after that fail too */
} ledger;

enum { LEDGER_MARGIN = 64 };

static inline void *ledger_allocate(void *data, size_t size, size_t alignment) {
    ledger *self = data;
    self->faults += !size || alignment < 16 || alignment > LEDGER_MARGIN;
    int64_t number = ++self->requests;
    bool is_refused = number == self->refused || (self->exhausted && number > self->refused);
    void *start = is_refused ? NULL : allocate_aligned(LEDGER_MARGIN + size, LEDGER_MARGIN);
    if (!start)
        return NULL;
    *(size_t *)start = size;
    self->bytes += (int64_t)size;
    return (char *)start + LEDGER_MARGIN;
}

static inline void ledger_release(void *data, void *memory, size_t size) {
    ledger *self = data;
    size_t *start = (size_t *)((char *)memory - LEDGER_MARGIN);
    self->faults += *start != size;
    self->bytes -= (int64_t)size;
    free_aligned(start);
}

static inline moth_config config_of(ledger *books) {
    return (moth_config){.allocator = {ledger_allocate, ledger_release, books}};
}

static inline void assert_shuts_down(const ledger *books) {
    if (moth_shutdown() != MOTH_OK)
        fail_msg("%s", moth_error(NULL));
    assert_int_equal(books->bytes, 0);
    assert_int_equal(books->faults, 0);
}

#endif
