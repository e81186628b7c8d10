/* A hash table from bytes to pointers. Zero is empty. Keys are copied; values are the caller's. */
#ifndef BASE_MAP_H
#define BASE_MAP_H

#include "base/memory.h"

struct map {
    struct map_node **nodes; /* NULL while the map is empty */
    size_t count, capacity;
    struct arena arena;
};

/* NULL if the key is absent, so values should not be NULL. */
void *map_get(const struct map *table, const void *key, size_t key_size);

/* Adds or replaces. */
int map_put(struct map *table, const void *key, size_t key_size, const void *value);

/* For a map used as a set. */
int map_mark(struct map *table, const void *key, size_t key_size);

void map_free(struct map *table);

#endif
