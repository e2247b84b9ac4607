#include "blocks.h"

#include "base/array.h"
#include "base/build.h"

/* Whether autograd ranks at or above `at`. For a key placed `below` another, its root's kind decides. */
static bool reaches_autograd(place at) {
    if (at.height)
        return false;
    const key *root = at.anchor;
    while (root->parent)
        root = root->parent;
    if (root->kind != KEY_AUTOGRAD)
        return root->kind < KEY_AUTOGRAD;
    return root != at.anchor || at.lift == 0;
}

/* Removes `which` from an active key set, leaving room to add one key. Slices are shared, so this copies. */
__attribute__((noinline)) static bool copy_without(blocks *self, active_keys *keys, const key *which) {
    if (!ARRAY_RESERVE(self->places, self->place_capacity, keys->end + keys->count + 1))
        return false;
    int count = 0;
    for (int i = 0; i < keys->count; i++) {
        if (self->places[keys->first + i].anchor != which)
            self->places[keys->end + count++] = self->places[keys->first + i];
    }
    keys->first = keys->end;
    keys->count = count;
    keys->end += count + 1;
    return true;
}

static bool set_included(blocks *self, active_keys *keys, key *which, bool included) {
    if (which->kind == KEY_AUTOGRAD) {
        keys->autograd_off = !included;
        keys->in_kernel = false;
        keys->recording = 0;
        return true;
    }
    if (!copy_without(self, keys, which))
        return false;
    if (included) {
        keys->is_watched |= which->kind == KEY_MODE;
        place added = {.anchor = which, .height = which->kind >= KEY_LEVEL ? keys->height : 0};
        place *places = self->places + keys->first;
        int i = keys->count++;
        for (; i > 0 && place_compare(places[i - 1], added) > 0; i--)
            places[i] = places[i - 1];
        places[i] = added;
    }
    return true;
}

static bool enter_handler(blocks *self, active_keys *keys, const frame *entered) {
    bool decomposing = entered->kind == FRAME_DECOMPOSE;
    while (keys->count &&
           place_compare(self->places[keys->first + keys->count - 1], entered->at) >= decomposing)
        keys->count--;
    if (entered->key->kind != KEY_MODE || decomposing)
        keys->nesting++;
    keys->in_kernel =
        entered->key->kind == KEY_BACKEND || (keys->in_kernel && entered->key->kind == KEY_LEVEL);
    if (decomposing)
        return true;
    if (HAS_GRAPHS && entered->key->kind == KEY_BACKEND)
        keys->compiled = NULL;
    if (!keys->autograd_off && reaches_autograd(entered->at)) {
        keys->autograd_off = true;
        keys->recording = entered->call;
    }
    /* A lifted wrapper ranks above the place where it is included, so turn that inclusion off too. */
    return entered->at.lift == 0 || keys->count == 0 || copy_without(self, keys, entered->key);
}

/* Computes a frame's active key set from `self->now`, the set below it. */
static bool apply(blocks *self, const mode_stack *owner, frame *entered) {
    active_keys *keys = &entered->above;
    bool done = true;
    *keys = self->now;
    keys->height++;
    if (entered->kind >= FRAME_HANDLER) {
        done = enter_handler(self, keys, entered);
    } else if (entered->resumed) {
        done = set_included(self, keys, entered->key, true);
    } else if (HAS_GRAPHS && entered->kind == FRAME_COMPILED) {
        keys->compiled = keys->compiled ? keys->compiled : entered->compiled;
    } else if (entered->kind == FRAME_MARK) {
        keys->label = entered->label ? entered->label : keys->label;
    } else {
        if (keys->owner != owner) /* a coroutine with a block of its own is outside its resumer's scopes */
            keys->scope = 0;
        keys->owner = owner;
        if (entered->kind == FRAME_SCOPE)
            keys->scope = entered->scope;
        else
            done = set_included(self, keys, entered->key, entered->kind == FRAME_INCLUDE);
        if (HAS_GRAPHS && entered->is_unscoped) /* what is made there is meant to last */
            keys->compiled = NULL;
    }
    return done;
}

/* The height of the innermost inclusion of `which`, from frame `depth` of `from` outwards; 0 if none. */
static int find_height(const blocks *self, const mode_stack *from, int depth, const key *which) {
    for (; from; from = from->outer, depth = from ? from->depth : 0) {
        for (int i = depth - 1; i >= 0; i--) {
            if (from->frames[i].kind == FRAME_INCLUDE && from->frames[i].key == which)
                return from->frames[i].above.height;
        }
    }
    for (int i = 0; i < self->switch_count; i++) {
        if (self->switches[i].key == which && self->switches[i].included)
            return i + 1;
    }
    return 0;
}

int blocks_height_of(const blocks *self, const key *which) {
    return find_height(self, self->top, self->top->depth, which);
}

const frame *blocks_handler_of(const mode_stack *current, const moth_op *op) {
    for (int i = current->depth - 1; i >= 0; i--) {
        if (current->frames[i].kind == FRAME_HANDLER && current->frames[i].op == op)
            return &current->frames[i];
    }
    return NULL;
}

static const active_keys *active_keys_at(const blocks *self, const mode_stack *which, int depth) {
    if (depth > 0)
        return &which->frames[depth - 1].above;
    return which->outer ? active_keys_at(self, which->outer, which->outer->depth) : &self->base;
}

bool blocks_was_included(const blocks *self, const mode_stack *current, const frame *handler) {
    const active_keys *before = active_keys_at(self, current, (int)(handler - current->frames));
    for (int i = 0; i < before->count; i++) {
        if (self->places[before->first + i].anchor == handler->key)
            return true;
    }
    return handler->key->kind == KEY_AUTOGRAD;
}

static bool refresh_stack(blocks *self, mode_stack *which) {
    if (which->outer && !refresh_stack(self, which->outer))
        return false;
    for (int i = 0; i < which->depth; i++) {
        frame *each = &which->frames[i];
        /* A handler whose mode has gone since it started keeps the height that the mode had. */
        int height = each->at.height ? find_height(self, which, i, each->at.anchor) : 0;
        if (height)
            each->at.height = height;
        if (!apply(self, which, each))
            return false;
        self->now = each->above;
    }
    return true;
}

bool blocks_refresh(blocks *self) {
    self->stale = true;
    self->base = (active_keys){0};
    for (int i = 0; i < self->switch_count; i++) {
        const key_switch *each = &self->switches[i];
        self->base.height++;
        if (!set_included(self, &self->base, each->key, !each->excluded))
            return false;
    }
    self->now = self->base;
    self->stale = !refresh_stack(self, self->top);
    return !self->stale;
}

bool blocks_switch(blocks *self, key *which, bool exclude, bool on) {
    int i = 0;
    while (i < self->switch_count && self->switches[i].key != which)
        i++;
    if (i == self->switch_count) {
        if (!ARRAY_RESERVE(self->switches, self->switch_capacity, i + 1))
            return false;
        self->switches[self->switch_count++] = (key_switch){.key = key_retain(which)};
    }
    key_switch *found = &self->switches[i];
    *(exclude ? &found->excluded : &found->included) = on;
    if (!found->included && !found->excluded) {
        memmove(found, found + 1, (size_t)(--self->switch_count - i) * sizeof *found);
        key_release(which);
    }
    self->stale = true;
    return true;
}

static inline bool includes_mode(const frame *each) {
    return each->kind == FRAME_INCLUDE && each->key->kind == KEY_MODE;
}

bool blocks_push(blocks *self, mode_stack *current, const frame *entered) {
    if (!ARRAY_RESERVE(current->frames, current->capacity, current->depth + 1))
        return false;
    frame *added = &current->frames[current->depth];
    added->kind = entered->kind; /* field by field: copying all of a struct that was just written stalls */
    added->scope = entered->scope;
    added->label = entered->label;
    added->resumed = entered->resumed;
    added->is_unscoped = entered->is_unscoped;
    added->key = entered->key;
    added->at = entered->at;
    added->op = entered->op;
    added->opened = entered->opened;
    added->call = self->calls += entered->kind == FRAME_HANDLER && entered->key->kind != KEY_AUTOGRAD;
    if (!apply(self, current, added))
        return false;
    self->mode_frames += includes_mode(added);
    key_retain(added->key);
    key_retain(added->at.anchor);
    self->now = added->above;
    if (current->depth++ == 0 && current != &self->main) {
        current->running = true;
        current->outer = self->top;
        if ((current->next = self->open))
            current->next->link = &current->next;
        *(current->link = &self->open) = self->top = current;
        self->open_count++;
    }
    return true;
}

void blocks_name_scope(blocks *self, uint32_t scope) {
    frame *newest = &self->top->frames[self->top->depth - 1];
    newest->scope = newest->above.scope = self->now.scope = scope;
}

static void close_stack(blocks *self, mode_stack *which) {
    if ((*which->link = which->next))
        which->next->link = which->link;
    self->open_count--;
    mode_stack **link = &self->top;
    while (*link && *link != which)
        link = &(*link)->outer;
    if (*link)
        *link = which->outer;
    which->running = false;
}

void blocks_leave(blocks *self, mode_stack *which, int depth) {
    if (depth >= which->depth)
        return;
    self->stale |= which != self->top;
    while (which->depth > depth) {
        frame *left = &which->frames[--which->depth];
        self->mode_frames -= includes_mode(left);
        key_release(left->key);
        key_release(left->at.anchor);
    }
    if (depth == 0 && which != &self->main)
        close_stack(self, which);
    self->now = *active_keys_at(self, self->top, self->top->depth);
}

void blocks_init(blocks *self) {
    *self = (blocks){.top = &self->main, .main.running = true};
}

void blocks_destroy(blocks *self) {
    while (self->open)
        blocks_leave(self, self->open, 0);
    blocks_leave(self, &self->main, 0);
    for (int i = 0; i < self->switch_count; i++)
        key_release(self->switches[i].key);
    moth_free(self->main.frames);
    moth_free(self->switches);
    moth_free(self->places);
}
