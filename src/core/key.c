#include "key.h"

#include "base/array.h"

key *key_new(key_kind kind, const char *name, int64_t serial, key *below) {
    size_t size = strlen(name) + 1;
    key *self = moth_malloc(sizeof(key) + size);
    if (!self)
        return NULL;
    *self = (key){.kind = kind, .references = 1, .serial = serial, .parent = key_retain(below)};
    memcpy(self->name, name, size);
    return self;
}

int64_t key_next_serial(void) {
    static _Atomic int64_t made;
    return ++made;
}

void key_release(key *self) {
    while (self && !key_is_shared(self) && --self->references == 0) {
        key *parent = self->parent;
        moth_free(self->handlers.by_op);
        moth_free(self);
        self = parent;
    }
}

static int depth_of(const key *self) {
    int depth = 0;
    while ((self = self->parent))
        depth++;
    return depth;
}

/* A shared wrapper is below a proxy of autograd, which stands for each context's own. */
static bool are_same(const key *a, const key *b) {
    return a == b || (a && b && a->kind == KEY_AUTOGRAD && b->kind == KEY_AUTOGRAD);
}

/* `below` makes the keys a forest, in which a key is just above its descendants. */
int key_compare(const key *a, const key *b) {
    int deeper = depth_of(a) - depth_of(b);
    for (int i = deeper; i > 0; i--)
        a = a->parent;
    for (int i = deeper; i < 0; i++)
        b = b->parent;
    if (are_same(a, b))
        return -deeper;
    while (!are_same(a->parent, b->parent)) {
        a = a->parent;
        b = b->parent;
    }
    if (a->kind != b->kind)
        return (int)a->kind - (int)b->kind;
    return a->serial > b->serial ? 1 : -1;
}

bool handler_kinds_set(handler_kinds *self, int id, handler_kind value) {
    if (id >= self->size && value == HANDLER_NONE)
        return true;
    if (!ARRAY_RESERVE(self->by_op, self->size, id + 1))
        return false;
    self->by_op[id] = (unsigned char)value;
    return true;
}
