#include "packed.h"

#include "base/os.h"

enum {
    MOST_NOTES = 8, /* of one storage */
    MOST_BYTES =
        128 << 20 /* of all copies: a large model gains little from them, and has no memory to spare */
};

typedef struct packed_note {
    struct packed_note *next;
    pool *pool;
    moth_tensor view; /* only to compare with */
    int64_t form, version;
    int64_t run; /* the first to see this version */
    moth_tensor *copy;
} packed_note;

static os_mutex mutex = OS_MUTEX;
static int64_t kept_bytes;

int64_t packed_next_run(void) {
    static _Atomic int64_t runs;
    return ++runs;
}

static void drop_copy(packed_note *self) {
    kept_bytes -= self->copy ? self->copy->numel : 0;
    moth_tensor_release(self->copy);
    self->copy = NULL;
}

/* Adds the note if there is none, and `memory` has room for it. */
static packed_note *note_for(pool *memory, const packed_request *wanted) {
    storage *over = tensor_of(wanted->weight)->storage;
    packed_note *found = NULL;
    int count = 0;
    for (packed_note *each = over->packed; each; each = each->next, count++) {
        if (each->version != over->version)
            drop_copy(each);
        if (each->form == wanted->form && tensors_coincide(&each->view, wanted->weight))
            found = each;
    }
    if (!found && memory && count < MOST_NOTES && (found = pool_take(memory, sizeof *found, (charge){0}))) {
        *found = (packed_note){over->packed, memory, *wanted->weight, wanted->form, .version = -1};
        over->packed = found;
    }
    if (found && found->version != over->version) {
        found->version = over->version;
        found->run = wanted->run;
    }
    return found;
}

/* Under a limit, a copy leaves half of the memory free. */
moth_tensor *packed_find(pool *memory, const packed_request *wanted, bool *is_due) {
    os_lock(&mutex);
    const packed_note *note = note_for(memory, wanted);
    moth_tensor *copy = note && note->copy ? moth_tensor_retain(note->copy) : NULL;
    *is_due = note && !copy && note->run != wanted->run && kept_bytes + wanted->bytes <= MOST_BYTES &&
              (!memory->max_bytes || pool_host_bytes(memory) + wanted->bytes <= memory->max_bytes / 2);
    os_unlock(&mutex);
    return copy;
}

void packed_keep(const packed_request *wanted, moth_tensor *copy) {
    os_lock(&mutex);
    packed_note *note = note_for(NULL, wanted);
    if (note && !note->copy) {
        note->copy = moth_tensor_retain(copy);
        kept_bytes += copy->numel;
    }
    os_unlock(&mutex);
}

void packed_forget(storage *over) {
    if (!over->packed)
        return;
    os_lock(&mutex);
    for (packed_note *each; (each = over->packed);) {
        over->packed = each->next;
        drop_copy(each);
        pool_give(each->pool, each, sizeof *each, (charge){0});
    }
    os_unlock(&mutex);
}
