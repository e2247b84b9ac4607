#include "symbol.h"

#include "implementation.h"
#include "registry.h"

#include <stdio.h>
#include <string.h>

enum { BUCKETS = 512 };

symbol symbol_of_fallbacks = {.name = "a fallback"};

static _Atomic(symbol *) buckets[BUCKETS];

static const char *without_core(const char *name) {
    return strncmp(name, "core::", 6) == 0 ? name + 6 : name;
}

static _Atomic(symbol *) *bucket_of(const char *name) {
    unsigned hash = 0;
    for (; *name; name++)
        hash = hash * 31 + (unsigned char)*name;
    return &buckets[hash % BUCKETS];
}

symbol *symbol_find(const char *name) {
    name = without_core(name);
    symbol *each = *bucket_of(name);
    while (each && strcmp(each->name, name) != 0)
        each = each->next;
    return each;
}

symbol *symbol_intern(const char *name, const char *overload) {
    name = without_core(name);
    size_t size = strlen(name) + strlen(overload) + 2;
    symbol *made = moth_malloc(sizeof *made + size);
    if (!made)
        return NULL;
    char *text = (char *)(made + 1);
    snprintf(text, size, "%s%s%s", name, overload[0] ? "." : "", overload);
    registry_lock();
    symbol *found = symbol_find(text);
    if (!found) {
        _Atomic(symbol *) *bucket = bucket_of(text);
        *made = (symbol){.next = *bucket, .name = text};
        atomic_store_explicit(bucket, made, memory_order_release);
    }
    registry_unlock();
    if (found)
        moth_free(made);
    return found ? found : made;
}

void symbols_clear(void) {
    implementations_free(&symbol_of_fallbacks);
    for (int i = 0; i < BUCKETS; i++) {
        for (symbol *each; (each = buckets[i]); moth_free(each)) {
            buckets[i] = each->next;
            implementations_free(each);
        }
    }
}
